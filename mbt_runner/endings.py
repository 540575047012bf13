"""Decides when a Job is over, and records what that means for its steps."""

import logging
import time
from collections.abc import Mapping, Set

from mbt_k8s.diagnose import JobState
from mbt_runner.runtimes import Runtime
from mbt_stages.progress import Failure
from mbt_stages.store import LATE_SECONDS, Store
from mbt_stages.volume import trouble
from mbt_stages.work import Job, Step

_LOOKS = 10
"""At a Job's progress, in the time that it may be silent."""

log = logging.getLogger(__name__)


def _placement(step: Step) -> object:
    return step.gpus, step.gpu_gib, step.replicas


class Endings:
    """Its clocks start again with the process, which only delays a verdict."""

    def __init__(self, store: Store, runtime: Runtime) -> None:
        self._store, self._runtime = store, runtime
        self._done_at: dict[str, float] = {}
        self._last_seen: dict[str, tuple[object, float, float]] = {}
        """A running Job's progress, since when it has been so, and when it was last read."""
        self.excused: set[str] = set()
        """Jobs that were there while the store could not be written to."""

    def is_over(self, job: Job, state: JobState, finished: Set[str], wanted: Mapping[str, Step]) -> bool:
        """If so, it has been closed."""
        if state.phase != "running":
            self._last_seen.pop(job.name, None)
        if state.phase in ("pending", "running"):
            message = self._reason_to_stop(job, state, finished, wanted)
        else:
            message = self._account_for(job, state, finished)
        if message:
            self.close(job.name, message)
        return bool(message)

    def close(self, name: str, message: str) -> None:
        log.info("%s is over: %s", name, message)
        self._store.close_job(name)
        self._done_at.pop(name, None)
        self._last_seen.pop(name, None)
        self.excused.discard(name)

    def _reason_to_stop(self, job: Job, state: JobState, finished: Set[str], wanted: Mapping[str, Step]) -> str:
        left = [step for step in job.steps if step.key not in finished]
        if not any(step.key in wanted for step in left or job.steps):
            return "No experiment wants its steps."
        if not left and (state.phase == "pending" or self._has_waited(job)):
            return "Its steps are finished, and its last pods were not needed."
        if state.phase == "running":
            return self._stall(job, finished)
        is_stale = any(_placement(step) != _placement(wanted.get(step.key, step)) for step in left)
        return "Its settings changed before it started." if is_stale or job.site != self._runtime.revision else ""

    def _has_waited(self, job: Job) -> bool:
        """For the store and the Job to agree that it is done."""
        return time.monotonic() - self._done_at.setdefault(job.name, time.monotonic()) >= LATE_SECONDS

    def _stall(self, job: Job, finished: Set[str]) -> str:
        limit, now = self._runtime.stall_seconds * 2 ** job.setbacks.get("stall", 0), time.monotonic()
        before, since, read = self._last_seen.setdefault(job.name, (None, now, now))
        if now - read < limit / _LOOKS:
            return ""
        places = [self._store.progress(job.name, pod) for pod in range(job.pods)]
        keys = sorted({place.key for place in places if place})
        seen = (places, [self._store.tallies(key) for key in keys])
        self._last_seen[job.name] = (seen, since if seen == before else now, now)
        if seen != before or now - since < limit:
            return ""
        message = f"It made no progress for {limit / 60:.3g} minutes. If it is only slow, raise `site.stallMinutes`."
        self._charge(job, self._open_keys(job, finished), keys, Failure(message=message, cause="stall"))
        return message

    def _open_keys(self, job: Job, finished: Set[str]) -> list[str]:
        failures = self._store.failures()
        return [s.key for s in job.steps if s.key not in finished and job.name not in failures.get(s.key, {})]

    def _account_for(self, job: Job, state: JobState, finished: Set[str]) -> str:
        if state.phase == "interrupted" or all(step.key in finished for step in job.steps):
            return state.detail or state.phase
        if job.name in self.excused or trouble(self._store.root):
            return "The store could not be written to."
        open_keys, progress = self._open_keys(job, finished), self._store.progress(job.name, state.pod)
        if open_keys and state.phase == "succeeded":
            if not self._has_waited(job):
                return ""
            progress = None
        if state.cause != "error":  # a pod whose child was killed has blamed something else
            failure = Failure(message=state.detail, cause=state.cause)
            open_keys += [progress.key] if progress and progress.key not in finished else []
        else:
            failure = Failure(message=(progress and progress.error) or f"Its Job ended early. {state.detail}".strip())
        started = [progress.key] if progress else []
        # After a node's fault all its steps rest, or each would be sent to that node in turn.
        self._charge(job, open_keys, open_keys if state.cause == "node" else started, failure)
        return state.detail or state.phase

    def _charge(self, job: Job, open_keys: list[str], started: list[str], failure: Failure) -> None:
        """A crash counts against the step that had started, or the first if none had."""
        for key in set(open_keys) & set(started) if started else open_keys[:1]:
            # The pod's own record says more, and may not be visible here yet.
            self._store.record_failure(key, job.name, failure, replace=failure.cause == "memory")
