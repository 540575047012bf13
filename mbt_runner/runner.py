"""The loop that both runtimes run: see what is there, record what ended, start what can start.

It keeps nothing that a restart would lose. It reads the runtime's Jobs first and the store second, so a Job that
has ended is never newer than the steps it published.
"""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from mbt_k8s.diagnose import JobState
from mbt_k8s.errors import ClusterError
from mbt_runner.endings import Endings
from mbt_runner.experiment import Experiment
from mbt_runner.live import HEARTBEAT_SECONDS, LIVE, Live
from mbt_runner.ready import Failures, by_key, given_up, resting
from mbt_runner.runtimes import Runtime
from mbt_runner.schedule import Situation, name_job, next_jobs, worth_resizing
from mbt_runner.usage import share_done
from mbt_stages.errors import UserError
from mbt_stages.files import write_record
from mbt_stages.progress import Cause, Failure
from mbt_stages.store import Store
from mbt_stages.volume import trouble
from mbt_stages.work import Job

_LEAVING_SECONDS = 300
"""A Job on a lost node is never gone. After this long its GPUs are no longer counted."""
_SURVEY_SECONDS, _RESIZE_SECONDS = 15, 120
"""A Job is resized only for a need that lasts, not while another experiment is between two Jobs."""


class Runner:
    def __init__(self, store: Store, runtime: Runtime) -> None:
        self._store, self._runtime, self._endings = store, runtime, Endings(store, runtime)
        self.live, self._written = Live(), Live()
        self._open: set[str] | None = None
        """The Jobs that were started and have not been closed."""
        self._leaving_since: dict[str, float] = {}
        self._misfit_since: dict[str, float] = {}
        self._turns: dict[str, float] = {}
        self._resting: set[str] = set()
        self._surveyed, self._done = 0.0, dict[str, float]()

    def tick(self, experiments: list[Experiment]) -> bool:
        """Moves these experiments on, and stops Jobs that none of them wants. Returns whether there is more to do."""
        jobs, fault = dict(self.live.jobs), ""
        try:
            states = self._runtime.observe()
            jobs = dict(states)
            self._move_on(experiments, states, jobs)
        except (UserError, ClusterError, OSError) as error:  # the API server or the volume may be back in a moment
            if fault := trouble(self._store.root):
                self._endings.excused.update(jobs)
            fault = fault or f"The scheduler cannot go on, and keeps trying: {error}"
        self.report(Live(experiments=[experiment.name for experiment in experiments], jobs=jobs, fault=fault))
        return bool(jobs or fault or self._resting)

    def report(self, live: Live) -> None:
        self.live = live.model_copy(update={"time": time.time()})
        changed = live.model_copy(update={"time": self._written.time}) != self._written
        if changed or self.live.time - self._written.time > HEARTBEAT_SECONDS:
            with suppress(OSError):
                write_record(self._store.root / LIVE, self.live)
                self._written = self.live

    def stop(self) -> None:
        """Ends every Job, for a runtime whose Jobs cannot outlive this process."""
        self.tick([])
        for name in self._runtime.observe():  # those that a round which failed has left
            self._runtime.remove(name)
        (self._store.root / LIVE).unlink(missing_ok=True)

    def _move_on(self, experiments: list[Experiment], states: dict[str, JobState], live: dict[str, JobState]) -> None:
        """`live` is kept up to date, so that it is right even if this raises."""
        store = self._store
        store.create()
        self._close_vanished(states)
        finished, plans = store.finished(), [experiment.wanted_steps() for experiment in experiments]
        wanted, running, leaving = by_key(plans), [], []
        for name, state in states.items():
            job = store.job(name)
            if state.phase == "leaving":
                leaving += [job] if job else []
            elif job and not store.is_spent(name) and not self._endings.is_over(job, state, finished, wanted):
                running.append(job)
            elif self._runtime.remove(name):
                del live[name]
            else:
                live[name] = JobState("leaving")
                leaving += [job] if job else []
        now = time.monotonic()
        self._leaving_since = {job.name: self._leaving_since.get(job.name, now) for job in leaving}
        leaving = [job for job in leaving if self._holds_gpus(job, states[job.name], now)]
        if is_survey := now - self._surveyed >= _SURVEY_SECONDS:
            self._surveyed, self._done = now, share_done(store, wanted.keys() - finished)
        failures = store.failures()
        self._resting = resting(failures, wanted, time.time()) - finished
        pools, failed = self._runtime.capacity.pools, given_up(failures).keys() | self._resting
        stuck = {name for name, state in states.items() if state.detail}
        self._turns = {key: turn for key, turn in self._turns.items() if key in wanted}
        situation = Situation(plans, pools, finished, failed, running, leaving, self._done, stuck, self._turns)
        if starting := next_jobs(situation):
            self._start_all(starting, failures, live)
        elif is_survey:
            self._resize(situation, states, now)

    def _start_all(self, jobs: list[Job], failures: Failures, live: dict[str, JobState]) -> None:
        if cause := trouble(self._store.root):
            raise UserError(cause)
        refusals = []
        for job in jobs:
            try:
                live[self._start(job, failures)] = JobState("pending")
            except ClusterError as error:  # a policy that refuses one Job must not hold up the others
                refusals.append(error)
            if job.gpus:
                self._turns[job.steps[0].key] = time.monotonic()
        if refusals:
            raise refusals[0]

    def _holds_gpus(self, job: Job, state: JobState, now: float) -> bool:
        return state.phase != "succeeded" and now - self._leaving_since[job.name] < _LEAVING_SECONDS

    def _close_vanished(self, states: Mapping[str, JobState]) -> None:
        """Someone deleted them, or they ended with a local run that was killed."""
        if self._open is None:
            self._open = self._store.open_jobs()
        for name in self._open - states.keys():
            if not self._store.is_spent(name):
                self._endings.close(name, "It was deleted.")
        self._open = set(states)

    def _resize(self, situation: Situation, states: Mapping[str, JobState], now: float) -> None:
        """One at a time. Its steps resume from their journals, in a Job of the width that is due."""
        names = [job.name for job in worth_resizing(situation) if states[job.name].phase == "running"]
        self._misfit_since = {name: self._misfit_since.get(name, now) for name in names}
        for name in [name for name in names if now - self._misfit_since[name] >= _RESIZE_SECONDS][:1]:
            self._endings.close(name, "It makes way for a Job with another number of replicas.")

    def _start(self, unnamed: Job, failures: Failures) -> str:
        setbacks = Counter[Cause]()
        for step in unnamed.steps:
            setbacks |= Counter(failure.cause for failure in failures.get(step.key, {}).values())
        job = name_job(unnamed, self._runtime.prefix, lambda name: self._store.is_spent(name) or name in self.live.jobs)
        job.created, job.site, job.setbacks = time.time_ns(), self._runtime.revision, dict(setbacks)
        self._store.add_job(job)
        try:
            self._runtime.start(job)
        except UserError as error:
            for step in job.steps:
                self._store.record_failure(step.key, job.name, Failure(message=str(error), permanent=True))
            self._endings.close(job.name, str(error))
        assert self._open is not None
        self._open.add(job.name)
        return job.name
