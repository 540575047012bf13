"""Says what state a Job is in, and why, from what the API server reports. Pure."""

from dataclasses import dataclass
from typing import Any, Literal

Object = dict[str, Any]

_IMAGE_FAULTS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")


@dataclass(frozen=True)
class JobState:
    phase: Literal["pending", "running", "succeeded", "failed", "leaving"]
    """A Job that is `leaving` has been deleted, and may still hold its GPUs."""
    detail: str = ""


def _condition(thing: Object, kind: str, status: str) -> Object | None:
    conditions = thing.get("status", {}).get("conditions", [])
    return next((c for c in conditions if c["type"] == kind and c["status"] == status), None)


def _container_state(pod: Object, state: str) -> Object:
    return next((c["state"][state] for c in pod["status"].get("containerStatuses", []) if state in c["state"]), {})


def why_pending(pod: Object, image_value: str = "site.image") -> str:
    """Nothing, for a pod that is starting normally."""
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return f"no node takes it: {unscheduled.get('message', '').partition(' preemption:')[0]}"
    waiting = _container_state(pod, "waiting")
    if waiting.get("reason") in (None, "ContainerCreating"):
        return ""
    if waiting["reason"] in _IMAGE_FAULTS:
        return f"its image cannot be pulled; check the chart's `{image_value}` and `site.imagePullSecrets`"
    return f"{waiting['reason']}: {waiting.get('message', '')}"


def _why_failed(pod: Object) -> str:
    ended = _container_state(pod, "terminated")
    if ended.get("reason") == "OOMKilled":  # the Job itself says only BackoffLimitExceeded
        return "It ran out of memory."
    if not ended:
        return str(pod["status"].get("message", "Its pod failed."))
    last_line = "".join(ended.get("message", "").strip().splitlines()[-1:])
    return f"It exited with status {ended['exitCode']}. {last_line}".strip()


def diagnose(job: Object, pods: list[Object], refusal: str = "") -> JobState:
    """`refusal` is the Job's latest FailedCreate event: a quota or Pod Security makes no pod at all."""
    if job["metadata"].get("deletionTimestamp"):
        return JobState("leaving")
    pod = max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)
    phase = pod and pod["status"].get("phase")
    # The pod knows about three seconds before the Job does.
    if phase == "Succeeded" or _condition(job, "Complete", "True"):
        return JobState("succeeded")
    if pod and phase == "Failed":
        return JobState("failed", _why_failed(pod))
    if _condition(job, "Failed", "True"):
        return JobState("failed", "Its pod was deleted or evicted.")
    if pod is None:
        return JobState("pending", refusal and f"the cluster refuses its pod: {refusal}")
    return JobState("running") if phase == "Running" else JobState("pending", why_pending(pod))
