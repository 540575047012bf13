"""Submits, lists, watches and deletes the Jobs of one release."""

import logging
import time
from collections.abc import Callable
from http import HTTPStatus

from kubernetes import watch
from ruamel.yaml import YAML

from mbt_k8s.connection import Cluster
from mbt_k8s.diagnose import JobState, Object, diagnose
from mbt_k8s.render import selector

log = logging.getLogger(__name__)


class Jobs:
    def __init__(self, cluster: Cluster, release: str) -> None:
        self._cluster, self._selector = cluster, selector("job", release)

    def submit(self, manifest: str) -> None:
        """Submitting a Job that exists does nothing."""
        body = YAML(typ="safe", pure=True).load(manifest)
        self._cluster.call(self._cluster.batch.create_namespaced_job, body=body, tolerate=HTTPStatus.CONFLICT)
        log.info("Submitted %s", body["metadata"]["name"])

    def delete(self, name: str) -> None:
        """In the foreground, so the Job is listed for as long as its pod holds GPUs."""
        delete = self._cluster.batch.delete_namespaced_job
        self._cluster.call(delete, name=name, propagation_policy="Foreground", tolerate=HTTPStatus.NOT_FOUND)
        log.info("Deleted %s", name)

    def states(self) -> dict[str, JobState]:
        cluster = self._cluster
        jobs = cluster.call(cluster.batch.list_namespaced_job, label_selector=self._selector)["items"]
        pods: dict[str, list[Object]] = {job["metadata"]["name"]: [] for job in jobs}
        for pod in (
            cluster.call(cluster.core.list_namespaced_pod, label_selector=self._selector)["items"] if jobs else ()
        ):
            pods.get(pod["metadata"]["labels"].get("batch.kubernetes.io/job-name"), []).append(pod)
        refusals = {} if all(pods.values()) else self._refusals()
        return {
            job["metadata"]["name"]: diagnose(
                job, pods[job["metadata"]["name"]], refusals.get(job["metadata"]["uid"], "")
            )
            for job in jobs
        }

    def watch(self, on_change: Callable[[], None]) -> None:
        """Calls back whenever a Job's pod changes, for ever. Events carry no state, so a broken watch loses none."""
        cluster = self._cluster
        while True:
            try:
                list_pods = cluster.core.list_namespaced_pod
                for _ in watch.Watch().stream(
                    list_pods, cluster.namespace, label_selector=self._selector, timeout_seconds=300
                ):
                    on_change()
            except Exception as error:  # a restart of the API server breaks it in several ways
                log.warning("The watch broke, and starts again: %s", error)
                time.sleep(5)

    def _refusals(self) -> dict[str, str]:
        events = self._cluster.call(self._cluster.core.list_namespaced_event, field_selector="reason=FailedCreate")
        # What comes before "forbidden" names a pod, and differs at every try.
        return {e["involvedObject"].get("uid"): e["message"].rpartition("forbidden: ")[2] for e in events["items"]}
