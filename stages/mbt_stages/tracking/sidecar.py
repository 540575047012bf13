"""Logs a Job's steps while they run. It is a process of its own, so MLflow can neither slow nor stop the work."""

import select
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mbt_stages.store import Store
from mbt_stages.tracking.receipts import read_receipt
from mbt_stages.work import Job

_PERIOD_SECONDS = 5
_LAST_CALL_SECONDS = 15


@contextmanager
def sidecar(store: Store, job: Job, pod: int) -> Iterator[Callable[[], None]]:
    """Gives a function that waits for a last report. Only failures need one: the scheduler sends finished steps."""
    # The first pod reports for all, or each would open a run of its own.
    if pod or job.steps[0].kind == "preparation":
        yield lambda: None
        return
    started: list[subprocess.Popen[bytes]] = []
    command = [sys.executable, "-m", __name__, str(store.root), job.name]
    later = threading.Timer(_PERIOD_SECONDS, lambda: started.append(subprocess.Popen(command, stdin=subprocess.PIPE)))
    later.start()  # a short Job is over before there is anything to report

    def settle() -> None:
        later.cancel()
        later.join()

    def last_call() -> None:
        settle()
        if not started:
            later.function()
        with suppress(subprocess.TimeoutExpired):
            started[0].communicate(timeout=_LAST_CALL_SECONDS)

    try:
        yield last_call
    finally:
        settle()
        for process in started:
            process.kill()


def _send(store: Store, job: Job, sent: dict[str, int]) -> None:
    from mbt_stages.tracking import steps
    from mbt_stages.tracking.runs import Runs

    runs, failures, progress = Runs(store), store.failures(), store.progress(job.name)
    for step in job.steps:
        if read_receipt(store, step.key):
            continue
        if manifest := store.manifest(step.key):
            steps.send_finished(runs, store, manifest)
        elif failure := failures.get(step.key, {}).get(job.name):
            steps.send_failed(runs, step, failure.message)
        elif progress and progress.key == step.key:
            sent[step.key] = steps.send_curves(runs, store, step, sent.get(step.key, 0))


def _follow(store: Store, job: Job) -> None:
    sent: dict[str, int] = {}
    complaint = ""
    while True:
        closing = select.select([sys.stdin], [], [], _PERIOD_SECONDS)[0]  # the worker closes it when it is done
        try:
            _send(store, job, sent)
        except Exception as error:
            if type(error).__name__ != complaint:
                complaint = type(error).__name__
                print(f"MLflow could not be written to, and will be tried again: {error}", flush=True)
        if closing:
            return


if __name__ == "__main__":
    opened = Store(Path(sys.argv[1]))
    if found := opened.job(sys.argv[2]):
        _follow(opened, found)
