"""Says why a pod has not started, and what cures that. Pure."""

from typing import Any

Object = dict[str, Any]

_IMAGE_FAULTS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_MOUNT_FAULTS = ("FailedMount", "FailedAttachVolume")


def condition(thing: Object, kind: str, status: str = "True") -> Object | None:
    conditions = thing.get("status", {}).get("conditions", [])
    return next((c for c in conditions if c["type"] == kind and c["status"] == status), None)


def container_state(pod: Object, state: str, when: str = "state") -> Object:
    statuses = pod["status"].get("containerStatuses", [])
    return next((c[when][state] for c in statuses if state in c.get(when, {})), {})


def last_words(ended: Object) -> str:
    return "".join(ended.get("message", "").strip().splitlines()[-1:])


def _why_unscheduled(message: str) -> str:
    reasons, _, preemption = message.partition("preemption:")
    said = reasons.partition("available: ")[2].partition(". no new claims")[0].strip(" .") or reasons.strip(" .")
    if "persistentvolumeclaim" in reasons.lower() or "persistent volumes to bind" in reasons:
        return (
            f"A volume is not bound ({said}). See `kubectl get pvc`: the store needs a `store.storageClass` that "
            "offers ReadWriteMany, or on a single node `store.accessMode: ReadWriteOnce`."
        )
    if "Insufficient" not in reasons and "Too many pods" not in reasons:
        return f"No node will take it ({said}). Check the site's `nodeSelector` and `tolerations`."
    # The scheduler tries to make room only on a node that would be large enough if it were empty.
    if all("not helpful" in part for part in preemption.split(",")):
        return (
            f"No node is large enough ({said}). Unless the cluster adds one, lower the spec's `gpus`, "
            "or the site's `perNode` or `memoryScale`."
        )
    return f"The nodes are busy ({said}). It starts when other work ends."


def why_pending(pod: Object, warning: Object | None = None, image_value: str = "site.image") -> str:
    """Nothing, for a pod that is starting normally. `warning` is its latest event."""
    if unscheduled := condition(pod, "PodScheduled", "False"):
        return _why_unscheduled(unscheduled.get("message", ""))
    waiting = container_state(pod, "waiting")
    reason, message = waiting.get("reason"), waiting.get("message", "")
    if reason in _IMAGE_FAULTS:
        return f"Its image cannot be pulled. Check the chart's `{image_value}` and `site.imagePullSecrets`."
    if reason == "CreateContainerConfigError":
        return f"It cannot be set up: {message}. Create that, or correct its name in the chart's values."
    if ended := container_state(pod, "terminated") or container_state(pod, "terminated", "lastState"):
        return f"It keeps ending ({ended.get('reason')}). {last_words(ended)}".strip()
    if reason not in (None, "ContainerCreating"):
        return f"{reason}: {message}"
    if warning and warning["reason"] in _MOUNT_FAULTS:
        return f"A volume cannot be mounted ({warning['message']}). On several nodes the store must be ReadWriteMany."
    return ""


def why_refused(warning: Object | None) -> str:
    """A quota or Pod Security makes no pod at all, only an event on the Job."""
    if not warning or warning["reason"] != "FailedCreate":
        return ""
    said = warning["message"].rpartition("forbidden: ")[2]  # what comes before names a pod, and differs at every try
    if "exceeded quota" in said:
        return f"The namespace has {said}. It starts when the quota has room, or is raised."
    return f"The cluster refuses its pod: {said}. Ask the admin to mend that, or the chart's values."
