"""Says what state a Job is in, and why, from what the API server reports. Pure."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from mbt_k8s.obstacles import Object, condition, container_state, last_words, why_pending, why_refused
from mbt_k8s.render import GANG

TERMINATED = 128 + signal.SIGTERM
_LOST_SECONDS = 90
"""Long enough for Kubernetes to notice a node that has gone, and for one that has not to end a pod."""
_MOST_EVICTIONS = 3
_INDEX = "batch.kubernetes.io/job-completion-index"


@dataclass(frozen=True)
class JobState:
    phase: Literal["pending", "running", "succeeded", "failed", "interrupted", "leaving"]
    """`interrupted` has ended through no fault of its own. `leaving` has been deleted, and may still hold its GPUs."""
    detail: str = ""
    """Why it failed, or what keeps any of its pods from starting."""
    pod: int = 0
    """The one that failed."""
    cause: Literal["error", "memory", "node"] = "error"


def _is_disrupted(pod: Object) -> bool:
    """Evicted, preempted, drained or deleted. Suspending a Job sets no condition."""
    return pod["status"].get("phase") != "Succeeded" and bool(
        condition(pod, "DisruptionTarget")
        or pod["metadata"].get("deletionTimestamp")
        or container_state(pod, "terminated").get("exitCode") == TERMINATED
    )


def _in_phase(pods: list[Object], phase: str) -> list[Object]:
    return [pod for pod in pods if pod["status"].get("phase", "Pending") == phase and not _is_disrupted(pod)]


def is_short_of_pods(job: Object, pods: list[Object]) -> bool:
    return len(_in_phase(pods, "Running") + _in_phase(pods, "Succeeded")) < int(job["spec"]["completions"])


def _failure(crashed: list[Object]) -> JobState:
    """The Job itself says only that an index failed. The first pod to end is the cause, or one that was killed."""

    def order(pod: Object) -> tuple[bool, str]:
        ended = container_state(pod, "terminated")
        return ended.get("reason") != "OOMKilled", ended.get("finishedAt") or ""

    pod = min(crashed, key=order)
    ended, index = container_state(pod, "terminated"), int(pod["metadata"]["annotations"][_INDEX])
    if ended.get("reason") == "OOMKilled":
        limit = pod["spec"]["containers"][0]["resources"]["limits"]["memory"]
        return JobState("failed", f"It ran out of memory at {limit}. Raise the site's `memoryScale`.", index, "memory")
    if not ended or "Unknown" in ended.get("reason", ""):  # the node turned it away, or restarted under it
        said = pod["status"].get("message") or ended.get("message") or "no reason given"
        return JobState("failed", f"The node {pod['spec'].get('nodeName')} failed it: {said}", index, "node")
    return JobState("failed", f"It exited with status {ended['exitCode']}. {last_words(ended)}".strip(), index)


def _is_long_ago(moment: str | None, now: float) -> bool:
    return moment is not None and now - datetime.fromisoformat(moment).timestamp() > _LOST_SECONDS


def _gang_failure(crashed: list[Object], running: list[Object], now: float) -> JobState:
    """A pod crashes when its peer's node dies, and the peer is shown as running for a while yet."""
    peers = [pod for pod in running if container_state(pod, "running")]
    if any(condition(pod, "Ready", "False") for pod in peers):
        return JobState("interrupted", "The node of one of its pods does not answer.")
    is_settled = any(_is_long_ago(container_state(pod, "terminated").get("finishedAt"), now) for pod in crashed)
    failure = _failure(crashed)
    return JobState("running") if peers and failure.cause == "error" and not is_settled else failure


def _why_suspended(job: Object) -> str:
    if queue := job["metadata"].get("labels", {}).get("kueue.x-k8s.io/queue-name"):
        return f"It waits for Kueue to admit it to '{queue}'. See `kubectl get workloads`."
    return "It is suspended, and goes on when its Job's `spec.suspend` is false again."


def diagnose(job: Object, pods: list[Object], warnings: Mapping[str, Object], now: float) -> JobState:
    """`warnings` has the latest event of the Job and of each pod, by uid."""
    if job["metadata"].get("deletionTimestamp"):
        return JobState("leaving")
    size = job["spec"]["completions"]
    waiting, running, succeeded, crashed = (_in_phase(pods, p) for p in ("Pending", "Running", "Succeeded", "Failed"))
    if len(succeeded) >= size or condition(job, "Complete"):  # the pods know three seconds before the Job does
        return JobState("succeeded")
    if job["spec"].get("suspend"):
        return JobState("pending", _why_suspended(job))
    obstacles = [why_pending(pod, warnings.get(pod["metadata"]["uid"])) for pod in waiting]
    if len(waiting + running + succeeded + crashed) < size:
        obstacles.append(why_refused(warnings.get(job["metadata"]["uid"])))
        notices = filter(None, (condition(pod, "DisruptionTarget") for pod in pods))
        obstacles += [f"Its pod was stopped ({notice.get('reason')}), and will be replaced." for notice in notices]
    obstacle = next(filter(None, obstacles), "")
    # A deleted pod leaves only a count. One whose node is gone never ends, and so is never replaced.
    is_lost = job.get("status", {}).get("failed", 0) > len(crashed)
    unended = [pod for pod in pods if pod["status"].get("phase") not in ("Succeeded", "Failed")]
    if any(_is_long_ago(pod["metadata"].get("deletionTimestamp"), now) for pod in unended):
        return JobState("interrupted", "The node of one of its pods does not answer.")
    # The kubelet evicts the pod that overfills its node, which would go on for ever.
    if len(evicted := [pod for pod in pods if pod["status"].get("reason") == "Evicted"]) >= _MOST_EVICTIONS * size:
        return JobState("failed", f"{evicted[-1]['status'].get('message')} For memory, raise the site's `memoryScale`.")

    if GANG in job["metadata"].get("annotations", {}):
        if is_lost or any(map(_is_disrupted, pods)):  # the others crash when they lose a peer
            return JobState("interrupted", "One of its pods was stopped.")
        if crashed and (waiting or obstacle):
            return JobState("failed", f"One of its pods did not start in time. {obstacle}".strip(), cause="node")
        if crashed:
            return _gang_failure(crashed, running, now)
        return JobState("pending", obstacle) if len(running + succeeded) < size else JobState("running")
    if running and 2 * len(crashed) <= size:  # with more gone, a new Job does better than the rest would
        lost = (
            f"{len(crashed)} of {size} pods failed, and the others go on. {_failure(crashed).detail}" if crashed else ""
        )
        return JobState("running", obstacle or lost)
    if crashed:
        return _failure(crashed)
    return JobState("interrupted", "Its pod was deleted.") if is_lost else JobState("pending", obstacle)
