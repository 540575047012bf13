"""Submits, lists, watches and deletes the Jobs of one release."""

import logging
import time
from collections.abc import Callable
from functools import cached_property
from http import HTTPStatus

from kubernetes import watch
from ruamel.yaml import YAML

from mbt_k8s.connection import Cluster
from mbt_k8s.diagnose import JobState, diagnose, is_short_of_pods
from mbt_k8s.obstacles import Object
from mbt_k8s.render import selector

log = logging.getLogger(__name__)


class Jobs:
    def __init__(self, cluster: Cluster, release: str) -> None:
        self._cluster, self._selector = cluster, selector("job", release)

    @cached_property
    def _owners(self) -> list[Object]:
        """The caller's service account. It outlasts upgrades, and takes the Jobs with it on uninstall."""
        me = self._cluster.identity()
        account = {"apiVersion": "v1", "kind": "ServiceAccount"}
        return [{**account, "name": me["username"].rpartition(":")[2], "uid": me["uid"]}] if me else []

    def submit(self, manifest: str) -> None:
        """Submitting a Job that exists does nothing."""
        body = YAML(typ="safe", pure=True).load(manifest)
        body["metadata"]["ownerReferences"] = self._owners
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
        is_starting = any(is_short_of_pods(job, pods[job["metadata"]["name"]]) for job in jobs)
        warnings = self._warnings() if is_starting else {}
        return {
            job["metadata"]["name"]: diagnose(job, pods[job["metadata"]["name"]], warnings, time.time()) for job in jobs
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

    def _warnings(self) -> dict[str, Object]:
        """The latest event of each object, by its uid."""
        events = self._cluster.call(self._cluster.core.list_namespaced_event, field_selector="type=Warning")["items"]
        in_order = sorted(events, key=lambda event: event.get("lastTimestamp") or "")
        return {event["involvedObject"].get("uid"): event for event in in_order}
