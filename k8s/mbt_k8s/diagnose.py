"""Says what state a Job is in, and why, from what the API server reports. Pure."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from mbt_k8s.obstacles import Object, condition, container_state, last_words, why_pending, why_refused
from mbt_k8s.render import GANG

TERMINATED = 128 + signal.SIGTERM
_INDEX = "batch.kubernetes.io/job-completion-index"


@dataclass(frozen=True)
class JobState:
    phase: Literal["pending", "running", "succeeded", "failed", "interrupted", "leaving"]
    """`interrupted` has ended through no fault of its own. `leaving` has been deleted, and may still hold its GPUs."""
    detail: str = ""
    """Why it failed, or what keeps any of its pods from starting."""
    pod: int = 0
    """The one that failed."""
    out_of_memory: bool = False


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
        return JobState("failed", f"It ran out of memory at {limit}. Raise the site's `memoryScale`.", index, True)
    if not ended:
        return JobState("failed", pod["status"].get("message", "Its pod failed."), index)
    return JobState("failed", f"It exited with status {ended['exitCode']}. {last_words(ended)}".strip(), index)


def _why_suspended(job: Object) -> str:
    if queue := job["metadata"].get("labels", {}).get("kueue.x-k8s.io/queue-name"):
        return f"It waits for Kueue to admit it to '{queue}'. See `kubectl get workloads`."
    return "It is suspended, and goes on when its Job's `spec.suspend` is false again."


def diagnose(job: Object, pods: list[Object], warnings: Mapping[str, Object]) -> JobState:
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
    obstacle = next(filter(None, obstacles), "")
    is_lost = job.get("status", {}).get("failed", 0) > len(crashed)  # a deleted pod leaves only a count

    if GANG in job["metadata"].get("annotations", {}):
        # The others crash when they lose a peer, or have waited too long for one.
        if is_lost or any(map(_is_disrupted, pods)) or (crashed and obstacle):
            return JobState("interrupted", "One of its pods was stopped, or never came.")
        if crashed:
            return _failure(crashed)
        return JobState("pending", obstacle) if len(running + succeeded) < size else JobState("running")
    if running and 2 * len(crashed) <= size:  # with more gone, a new Job does better than the rest would
        lost = (
            f"{len(crashed)} of {size} pods failed, and the others go on. {_failure(crashed).detail}" if crashed else ""
        )
        return JobState("running", obstacle or lost)
    if crashed:
        return _failure(crashed)
    return JobState("interrupted", "Its pod was deleted.") if is_lost else JobState("pending", obstacle)
