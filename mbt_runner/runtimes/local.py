"""Runs Jobs as subprocesses, on this machine's GPUs if it has any."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

from mbt_k8s.diagnose import TERMINATED, JobState
from mbt_k8s.site import Site
from mbt_runner.capacity import Capacity
from mbt_stages.store import Store
from mbt_stages.team import POD_VARIABLE
from mbt_stages.work import Job

_STOP_SECONDS = 10
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}
"""Otherwise glibc hands every large tensor back to the kernel, and a CPU spends much of its time on page faults."""


def find_gpus() -> dict[str, float]:
    """GiB of memory by device, for the GPUs that CUDA_VISIBLE_DEVICES allows."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    rows = [line.split(", ") for line in answer.stdout.splitlines()] if answer.returncode == 0 else []
    return {
        uuid: float(mib) / 1024
        for index, uuid, mib in rows
        if mib.isdecimal() and (allowed is None or {index, uuid} & set(allowed.replace(" ", "").split(",")))
    }


def capacity_of(gpus: dict[str, float]) -> Capacity:
    return Capacity.alike(len(gpus), min(gpus.values(), default=0))


@dataclass
class _Child:
    process: "subprocess.Popen[bytes]"
    devices: list[str]

    def signal_all(self, number: int) -> bool:
        """Whether any process of its group is left."""
        self.process.poll()
        try:
            os.killpg(self.process.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True


class LocalRuntime:
    """A process stands for each pod."""

    prefix, revision = "local", ""

    def __init__(self, store: Store) -> None:
        self._store, self._gpus = store, find_gpus()
        self._children: dict[str, list[_Child]] = {}
        self.capacity = capacity_of(self._gpus)
        self.stall_seconds = 60 * Site().stall_minutes if self._gpus else math.inf  # on a CPU, an hour is no sign

    def observe(self) -> dict[str, JobState]:
        return {name: _state([child.process.poll() for child in pods]) for name, pods in self._children.items()}

    def start(self, job: Job) -> None:
        busy = {device for pods in self._children.values() for child in pods for device in child.devices}
        free, each = [device for device in self._gpus if device not in busy], job.gpus // job.pods
        pods = self._children[job.name] = []
        for pod in range(job.pods):
            devices = free[pod * each : (pod + 1) * each]
            own = {"CUDA_VISIBLE_DEVICES": ",".join(devices), POD_VARIABLE: str(pod)}
            with self._store.log(job.name, pod).open("ab") as log:
                process = subprocess.Popen(
                    [sys.executable, "-Pum", "mbt_stages.container", str(self._store.root), job.name, "--local"],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env={**({} if self._gpus else KEEP_FREED_MEMORY), **os.environ, **own},
                    start_new_session=True,  # so that its children can be stopped with it
                )
            pods.append(_Child(process, devices))

    def remove(self, name: str) -> bool:
        """Waits for vLLM or torchrun too, which hold the GPUs."""
        pods, deadline = self._children.pop(name), time.monotonic() + _STOP_SECONDS
        for child in pods:
            child.signal_all(signal.SIGTERM)
        for child in pods:
            while child.signal_all(0) and time.monotonic() < deadline:
                time.sleep(0.02)
            child.signal_all(signal.SIGKILL)
            child.process.communicate()
        return True


def _state(statuses: list[int | None]) -> JobState:
    if None in statuses:
        return JobState("running")
    for pod, status in enumerate(statuses):
        if status == -signal.SIGKILL:
            return JobState("failed", "It was killed, most often for lack of memory.", pod)
        if status not in (0, TERMINATED, -signal.SIGTERM):
            return JobState("failed", f"It exited with status {status}.", pod)
    return JobState("succeeded") if statuses and not any(statuses) else JobState("interrupted")
