"""The loop that both runtimes run: see what is there, record what ended, start what can start.

It keeps nothing that a restart would lose. It reads the runtime's Jobs first and the store second, so a Job that
has ended is never newer than the steps it published.
"""

import time
from collections.abc import Set

from pydantic import BaseModel

from mbt_k8s.diagnose import JobState
from mbt_runner.experiment import Experiment
from mbt_runner.runtimes import Runtime
from mbt_runner.schedule import given_up, name_job, next_jobs
from mbt_stages.errors import UserError
from mbt_stages.files import read_record, write_record
from mbt_stages.store import Store
from mbt_stages.work import Failure, Job

_LATE_RECORD_SECONDS = 90
"""How long a shared file system may take to show what a Job that succeeded has published."""
_HEARTBEAT_SECONDS, _SILENCE_SECONDS = 5, 30


class Live(BaseModel):
    """What the runner last saw, for `status`."""

    time: float
    experiments: list[str]
    jobs: dict[str, str]
    """What keeps each Job from starting, if anything does."""
    fault: str = ""
    """Why the runner's last round failed."""


class _Outcome(BaseModel):
    message: str


def read_live(store: Store) -> Live:
    live = read_record(store.root / "live.json", Live)
    return live if live and time.time() - live.time < _SILENCE_SECONDS else Live(time=0, experiments=[], jobs={})


class Runner:
    def __init__(self, store: Store, runtime: Runtime) -> None:
        self._store, self._runtime = store, runtime
        self._succeeded_at: dict[str, float] = {}
        self._live = Live(time=0, experiments=[], jobs={})

    def tick(self, experiments: list[Experiment]) -> bool:
        """Moves these experiments on, and stops Jobs that none of them wants. Returns whether any Job is left."""
        states = self._runtime.observe()
        finished = self._store.finished()
        plans = [experiment.wanted_steps() for experiment in experiments]
        wanted = {step.key for steps in plans for step in steps}
        live: dict[str, str] = {}
        running: set[str] = set()
        free = self._runtime.capacity.budget
        for name, state in states.items():
            job = self._store.job(name)
            if job and self._stays(job, state, finished, wanted):
                live[name] = state.detail if state.phase == "pending" else ""
                running |= {step.key for step in job.steps} - finished
                free -= job.gpus
            elif state.phase == "leaving":
                free -= job.gpus if job else 0
            else:
                self._runtime.remove(name)

        failed = given_up(self._store.failures()).keys()
        for unnamed in next_jobs(plans, finished, running, failed, free, self._runtime.capacity.budget):
            job = name_job(unnamed, self._runtime.prefix, self._is_spent)
            self._store.add_job(job)
            try:
                self._runtime.start(job)
            except UserError as error:
                for step in job.steps:
                    self._store.record_failure(step.key, job.name, Failure(message=str(error), permanent=True))
                self._close(job, str(error))
            live[job.name] = ""
        self._report(Live(time=time.time(), experiments=[experiment.name for experiment in experiments], jobs=live))
        return bool(live)

    def report_fault(self, fault: str) -> None:
        """Tells those who wait why nothing moves."""
        self._report(self._live.model_copy(update={"time": time.time(), "fault": fault}))

    def stop(self) -> None:
        """Ends every Job, for a runtime whose Jobs cannot outlive this process."""
        self.tick([])
        (self._store.root / "live.json").unlink(missing_ok=True)

    def _stays(self, job: Job, state: JobState, finished: Set[str], wanted: Set[str]) -> bool:
        """Whether a Job is still under way. If not, its outcome has been recorded when this returns."""
        if state.phase == "leaving" or self._is_spent(job.name):
            return False
        if state.phase in ("pending", "running"):
            if any(step.key in wanted for step in job.steps):
                return True
            self._close(job, "No experiment wants its steps.")
            return False
        failures = self._store.failures()
        open_keys = [s.key for s in job.steps if s.key not in finished and job.name not in failures.get(s.key, {})]
        if open_keys and state.phase == "succeeded":
            since = self._succeeded_at.setdefault(job.name, time.monotonic())
            if time.monotonic() - since < _LATE_RECORD_SECONDS:
                return True
        self._charge(job, state, open_keys)
        self._close(job, state.detail or state.phase)
        return False

    def _charge(self, job: Job, state: JobState, open_keys: list[str]) -> None:
        """A crash counts against the step that had started, or the first if none had. An interruption is free."""
        progress = self._store.progress(job.name)
        for key in open_keys[:1] if progress is None else set(open_keys) & {progress.key}:
            message = f"Its Job ended before it did. {state.detail}".strip()
            self._store.record_failure(key, job.name, Failure(message=message, permanent=False))

    def _close(self, job: Job, message: str) -> None:
        self._succeeded_at.pop(job.name, None)
        write_record(self._store.job_folder(job.name) / "outcome.json", _Outcome(message=message))

    def _is_spent(self, name: str) -> bool:
        return (self._store.job_folder(name) / "outcome.json").exists()

    def _report(self, live: Live) -> None:
        changed = live.model_copy(update={"time": self._live.time}) != self._live
        if changed or live.time - self._live.time > _HEARTBEAT_SECONDS:
            write_record(self._store.root / "live.json", live)
            self._live = live
