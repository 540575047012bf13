"""Where Jobs run: as subprocesses, or on Kubernetes."""

from typing import Protocol

from mbt_k8s.diagnose import JobState
from mbt_runner.capacity import Capacity
from mbt_stages.work import Job


class Runtime(Protocol):
    capacity: Capacity
    prefix: str
    """Starts the name of every Job."""
    revision: str
    """Changes with the settings that a Job is started under."""
    stall_seconds: float

    def observe(self) -> dict[str, JobState]:
        """Every Job that was started and has not been removed."""
        ...

    def start(self, job: Job) -> None:
        """Raises `UserError` if the Job is refused for good."""
        ...

    def remove(self, name: str) -> bool:
        """Stops a Job if it still runs. Returns whether it is gone, or else it will be seen `leaving`."""
        ...
