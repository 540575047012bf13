"""The entry point of every Job, in a container or a subprocess: runs its steps and publishes each."""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from mbt_stages import hardware
from mbt_stages.attempt import Attempt
from mbt_stages.engines import open_engine
from mbt_stages.engines.interface import Engine
from mbt_stages.errors import UserError
from mbt_stages.files import read_lines
from mbt_stages.stages import STAGES
from mbt_stages.store import METRICS, Store
from mbt_stages.tracking.sidecar import sidecar
from mbt_stages.weights import locate
from mbt_stages.work import FORMAT, Failure, Job, Manifest, Progress, Step


class Worker:
    def __init__(self, store: Store, job: Job) -> None:
        self._store, self._job = store, job
        self._open = ExitStack()
        self._engine: Engine | None = None
        self._cannot_start: Exception | None = None

    def run(self) -> bool:
        """Whether every step is finished. One step's failure does not stop the next."""
        with self._open:
            return all([self._try(step) for step in self._job.steps])  # noqa: C419

    def _try(self, step: Step) -> bool:
        if self._store.manifest(step.key):
            return True
        print(f"==> {step.name} ({step.key})", flush=True)
        self._store.set_progress(self._job.name, Progress(key=step.key))
        try:
            self._run_step(step)
        except Exception as error:
            failure = Failure.of(error)
            if not failure.permanent:
                traceback.print_exc()
                self._open.close()  # the engine may be what broke, so the next step starts another
                self._engine = None
        else:
            return True
        if self._store.manifest(step.key):  # another attempt won, and cleared this one's folder away
            return True
        print(f"Failed: {failure.message}", flush=True)
        self._store.record_failure(step.key, self._job.name, failure)
        return False

    def _run_step(self, step: Step) -> None:
        stage = STAGES.get(step.stage)
        if self._job.format != FORMAT or stage is None or stage.version != step.version:
            raise UserError(
                f"This step was written for another version of the {step.stage} stage. "
                "Use the same version of mbt-runner for the command, the controller and the Jobs' image."
            )
        started = time.time()
        folder = self._store.attempts(step.key) / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        attempt = Attempt(self._store, self._job.name, step, folder, lambda: self._start_engine(step))
        attempt.output.mkdir(parents=True)
        summary = stage.run(stage.settings.model_validate(step.settings), attempt)
        if points := [json.dumps(point) + "\n" for point in read_lines(attempt.left_behind(METRICS))]:
            (attempt.output / METRICS).write_text("".join(points))
        manifest = Manifest(
            step=step,
            summary=summary,
            libraries=hardware.libraries(),
            hardware=hardware.describe(),
            finished=time.time(),
            seconds=time.time() - started,
            gpu_seconds=attempt.working_seconds and attempt.working_seconds * self._job.gpus,
        )
        self._store.publish(attempt.output, manifest)
        print(f"Finished {summary.rows} rows in {manifest.seconds:.1f} s", flush=True)

    def _start_engine(self, step: Step) -> Engine:
        assert step.model
        if self._cannot_start:  # the Job's other steps would wait minutes each for the same error
            raise self._cannot_start
        if self._engine is None:
            note = f"loading {step.model.weights.name}"
            self._store.set_progress(self._job.name, Progress(key=step.key, note=note))
            try:
                self._engine = self._open.enter_context(
                    open_engine(locate(step.model.weights, self._store), step.model, self._job.replicas)
                )
            except Exception as error:
                self._cannot_start = error
                raise
        return self._engine


def _exit_on_sigterm(store: Store, job: Job) -> None:
    """Journals and checkpoints are safe at any moment. The exit status must not be 0, or the Job would be Complete."""

    def leave(*_: object) -> None:
        store.set_progress(job.name, Progress(key="", interrupted=True))
        os._exit(128 + signal.SIGTERM)

    signal.signal(signal.SIGTERM, leave)


def _end_with_parent() -> None:
    """Standard input is a pipe from the local runner, so it closes even if that is killed outright."""
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)


@contextmanager
def _copy_output_to(log: Path) -> Iterator[None]:
    """A pod's own log goes with the pod. This copy, children's output included, stays in the store."""
    tee = subprocess.Popen(["tee", "-a", str(log)], stdin=subprocess.PIPE)
    assert tee.stdin
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    for descriptor in originals:
        os.dup2(tee.stdin.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
        tee.stdin.close()
        try:
            tee.wait(2)
        except subprocess.TimeoutExpired:  # a lingering child still holds the pipe
            tee.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("job")
    parser.add_argument("--local", action="store_true", help="end when standard input closes")
    arguments = parser.parse_args()
    store = Store(arguments.store)
    job = store.job(arguments.job)
    if job is None:
        sys.exit(f"{store.root} has no Job {arguments.job}. Jobs are created by `mbt-run apply`.")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    _exit_on_sigterm(store, job)
    if arguments.local:
        threading.Thread(target=_end_with_parent, daemon=True).start()
    log = nullcontext() if arguments.local else _copy_output_to(store.log(job.name))
    with log, sidecar(store, job.name) as last_call:
        if job.gpus and not hardware.visible_gpus():
            print("No GPU is visible, so this Job runs on the CPU.", flush=True)
        if not (finished := Worker(store, job).run()):
            last_call()
    sys.stdout.flush()
    os._exit(0 if finished else 1)  # tearing down torch and vLLM would hold the GPUs for seconds more


if __name__ == "__main__":
    main()
