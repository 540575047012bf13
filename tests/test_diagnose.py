"""From what the API server reports to a Job's state. The cluster's tests show that it reports these."""

import pytest

from mbt_k8s.diagnose import diagnose
from mbt_k8s.fit import misfit
from mbt_k8s.render import GANG, JobRequest
from mbt_k8s.site import Pool, Site

EVICTED = {"type": "DisruptionTarget", "status": "True", "reason": "Drained"}


def pod(phase, *conditions, **state):
    return {
        "metadata": {"uid": "pod", "annotations": {"batch.kubernetes.io/job-completion-index": "0"}},
        "spec": {"containers": [{"resources": {"limits": {"memory": "8Mi"}}}]},
        "status": {"phase": phase, "conditions": conditions, "containerStatuses": [{"state": state}] * bool(state)},
    }


def ended(status, *conditions, **more):
    return pod("Failed", *conditions, terminated={"exitCode": status, **more})


def unscheduled(reasons, preemption):
    message = f"0/3 nodes are available: {reasons}. preemption: 0/3 nodes are available: {preemption}."
    return pod("Pending", {"type": "PodScheduled", "status": "False", "message": message})


NOW, LATELY, LONG_AGO = 3600, "1970-01-01T00:59:50Z", "1970-01-01T00:00:00Z"
RUNNING, DONE = pod("Running", running={"startedAt": LONG_AGO}), pod("Succeeded")
SILENT = pod("Running", {"type": "Ready", "status": "False"}, running={"startedAt": LONG_AGO})
PRESSED = {**ended(137), "status": ended(137, EVICTED)["status"] | {"reason": "Evicted", "message": "Low on memory."}}
TURNED_AWAY = {**pod("Failed"), "status": {"phase": "Failed", "message": "UnexpectedAdmissionError"}}


def deleted(moment):
    return RUNNING | {"metadata": RUNNING["metadata"] | {"deletionTimestamp": moment}}


NO_USE, NO_VICTIMS = "2 Preemption is not helpful for scheduling", "1 No preemption victims found for incoming pod"
BUSY = unscheduled("3 Insufficient nvidia.com/gpu", f"{NO_VICTIMS}, {NO_USE}")


@pytest.mark.parametrize(
    ("gang", "pods", "failed", "phase", "detail"),
    [
        (False, [DONE, DONE], 0, "succeeded", ""),
        (False, [RUNNING, BUSY], 0, "running", "The nodes are busy (3 Insufficient nvidia.com/gpu)"),
        (False, [DONE, BUSY], 0, "pending", "busy"),
        (False, [RUNNING, ended(1)], 1, "running", "1 of 2 pods failed"),
        (False, [DONE, ended(1, message="a\nBoom\n")], 1, "failed", "It exited with status 1. Boom"),
        (False, [DONE, ended(137, EVICTED)], 0, "pending", "stopped (Drained), and will be replaced"),
        (False, [DONE, ended(143)], 0, "pending", ""),
        (False, [DONE, deleted(LATELY)], 0, "pending", ""),
        (False, [RUNNING, deleted(LONG_AGO)], 0, "interrupted", "does not answer"),
        (False, [RUNNING, *[PRESSED] * 5], 0, "running", ""),
        (False, [RUNNING, *[PRESSED] * 6], 0, "failed", "Low on memory."),
        (False, [DONE, TURNED_AWAY], 1, "failed", "failed it: UnexpectedAdmissionError"),
        (False, [DONE], 1, "interrupted", ""),
        (False, [unscheduled("3 Insufficient memory", NO_USE)], 0, "pending", "No node is large enough"),
        (False, [unscheduled("3 node(s) had untolerated taint", NO_USE)], 0, "pending", "`tolerations`"),
        (False, [pod("Pending", waiting={"reason": "ContainerCreating"})], 0, "pending", "must be ReadWriteMany"),
        (True, [RUNNING, DONE], 0, "running", ""),
        (True, [RUNNING, BUSY], 0, "pending", "busy"),
        (True, [ended(1), BUSY], 1, "failed", "did not start in time. The nodes are busy"),
        (True, [ended(1, finishedAt=LATELY), RUNNING], 1, "running", ""),
        (True, [ended(1, finishedAt=LATELY), SILENT], 1, "interrupted", "does not answer"),
        (True, [ended(1), ended(137, EVICTED)], 2, "interrupted", ""),
        (True, [ended(1)], 2, "interrupted", ""),
        (True, [RUNNING, ended(1, finishedAt=LONG_AGO)], 1, "failed", "status 1"),
        (True, [ended(1), ended(137, reason="OOMKilled")], 2, "failed", "out of memory at 8Mi"),
    ],
)
def test_a_job_of_two_pods(gang, pods, failed, phase, detail):
    metadata = {"uid": "job", "annotations": {GANG: "true"} if gang else {}}
    job = {"metadata": metadata, "spec": {"completions": 2}, "status": {"failed": failed}}
    state = diagnose(job, pods, {"pod": {"reason": "FailedAttachVolume", "message": "Multi-Attach error"}}, NOW)
    assert (state.phase, detail in state.detail) == (phase, True)
    assert (state.cause == "node") == ("failed it" in detail or "in time" in detail)


def node(memory, gpus=None, **labels):
    allocatable = {"cpu": "63500m", "memory": memory, **({"nvidia.com/gpu": gpus} if gpus else {})}
    return {"metadata": {"labels": labels}, "status": {"allocatable": allocatable}}


@pytest.mark.parametrize(
    ("nodes", "fault"),
    [
        ([node("8Gi", "8", kind="a"), node("64Gi", "4", kind="a")], ""),
        ([node("8Gi", "8", kind="a"), node("64Gi", "8", kind="b")], "needs 16.0 GiB of memory"),
        ([node("64Gi", "2", kind="a")], "needs 4 nvidia.com/gpu in one pod, and the nearest node has 2"),
        ([node("1Gi", kind="a"), node("1Gi", "1")], ""),  # the pool may be scaled up from nothing
    ],
)
def test_a_job_must_fit_one_of_its_pools_nodes(nodes, fault):
    job = JobRequest("job", [], 16, 16384, 32768, 1, gpus=4, pool=Pool(node_selector={"kind": "a"}))
    found = misfit(job, Site(), nodes, [])
    assert fault in found and bool(found) == bool(fault)
