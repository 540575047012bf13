"""Runs one pod's part of a Job: each step in turn, published as it finishes."""

import json
import shutil
import time
import traceback
import uuid
from contextlib import ExitStack, suppress

from mbt_stages import hardware
from mbt_stages.attempt import Attempt
from mbt_stages.engines import open_endpoint, open_engine
from mbt_stages.engines.interface import Engine
from mbt_stages.errors import UserError
from mbt_stages.files import read_lines
from mbt_stages.progress import Failure, Progress
from mbt_stages.stages import stage_for
from mbt_stages.store import METRICS, Store
from mbt_stages.team import LeftToPeer, Team
from mbt_stages.volume import trouble
from mbt_stages.weights import locate
from mbt_stages.work import Job, Manifest, Step


class Worker:
    def __init__(self, store: Store, job: Job, pod: int = 0) -> None:
        self._store, self._job, self._pod = store, job, pod
        self._open = ExitStack()
        self._engine: Engine | None = None
        self._cannot_start: Exception | None = None

    def run(self) -> bool:
        """Whether no step failed. One that does stops no other, but a store that cannot be written to raises."""
        with self._open:
            return all([self._try(step) for step in self._job.steps])  # noqa: C419

    def _say(self, progress: Progress) -> None:
        self._store.set_progress(self._job.name, progress, self._pod)

    def _try(self, step: Step) -> bool:
        if self._store.manifest(step.key):
            return True
        print(f"==> {step.name} ({step.key})", flush=True)
        self._say(Progress(key=step.key))
        try:
            self._run_step(step)
        except LeftToPeer:
            print("This pod's part is done.", flush=True)
        except Exception as error:
            if not self._store.manifest(step.key):  # or another attempt won, and cleared this one's folder away
                self._fail(step, error)
                return False
        if self._store.manifest(step.key):
            shutil.rmtree(self._store.attempts(step.key), ignore_errors=True)
        return True

    def _fail(self, step: Step, error: Exception) -> None:
        if trouble(self._store.root):
            raise error
        failure = Failure.of(error)
        if not isinstance(error, UserError):
            traceback.print_exception(error)
            self._open.close()  # the engine may be what broke, so the next step starts another
            self._engine = None
        print(f"Failed: {failure.message}", flush=True)
        if self._job.is_gang and not failure.permanent:
            self._say(Progress(key=step.key, error=failure.message))
        else:
            self._store.record_failure(step.key, self._job.name, failure)

    def _attempt(self, step: Step) -> Attempt:
        job, attempts = self._job, self._store.attempts(step.key)
        team = Team(self._pod, job.pods, attempts / f"{job.created}-{job.name}") if job.pods > 1 else None
        folder = team.folder if team and job.is_gang else attempts / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        attempt = Attempt(self._store, job.name, step, folder, lambda: self._start_engine(step), team)
        attempt.output.mkdir(parents=True, exist_ok=True)
        return attempt

    def _run_step(self, step: Step) -> None:
        if self._cannot_start and self._job.pods > 1:  # before it claims rows that a sound replica could do
            raise self._cannot_start
        stage, attempt = stage_for(step, self._job.format), self._attempt(step)
        self._store.await_steps(step.made_from)
        try:
            summary = stage.run(stage.settings.model_validate(step.settings), attempt)
        finally:
            with suppress(OSError):
                attempt.write_tally()
        if points := [json.dumps(point) + "\n" for point in read_lines(attempt.left_behind(METRICS))]:
            (attempt.output / METRICS).write_text("".join(points))
        manifest = Manifest(
            step=step,
            summary=summary,
            libraries=hardware.libraries(),
            hardware=hardware.describe(),
            finished=time.time(),
            seconds=time.time() - attempt.started,
            gpu_seconds=(attempt.working_seconds and attempt.working_seconds * step.gpus) or None,
            held_gpu_seconds=sum(tally.gpu_seconds for tally in self._store.tallies(step.key)),
        )
        self._store.publish(attempt.output, manifest)
        print(f"Finished {summary.rows} rows in {manifest.seconds:.1f} s", flush=True)

    def _start_engine(self, step: Step) -> Engine:
        assert step.model
        if self._cannot_start:  # the Job's other steps would wait minutes each for the same error
            raise self._cannot_start
        if self._engine is None:
            self._say(Progress(key=step.key, note=f"loading {step.model.weights.name}"))
            try:
                opened = (
                    open_endpoint(step.endpoint)
                    if step.endpoint
                    else open_engine(locate(step.model.weights, self._store), step.model)
                )
                self._engine = self._open.enter_context(opened)
            except Exception as error:
                self._cannot_start = error
                raise
        return self._engine
