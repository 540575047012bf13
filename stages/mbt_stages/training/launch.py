"""Runs a training function in this process, or under torchrun with one process for each GPU."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NoReturn

from pydantic import BaseModel, NonNegativeFloat, PositiveInt

from mbt_stages.attempt import Attempt, Mark, S
from mbt_stages.errors import UserError
from mbt_stages.files import read_record, write_record
from mbt_stages.hardware import CPUS_PER_GPU, visible_gpus
from mbt_stages.settings import UNKEYED, Settings
from mbt_stages.work import Failure, Summary

SMOKE_UPDATES = 2
_CALL, _RESULT, _FAILURE = "call.pickle", "result.json", "failure.json"


class Placement(Settings):
    """How training is laid out on hardware. None of it changes the batch that an update sees."""

    gpus: Annotated[PositiveInt | None, UNKEYED] = None
    """Default: four as in the paper, more if the model needs them, fewer if the budget is smaller."""
    micro_batch_tokens: Annotated[PositiveInt | None, UNKEYED] = None
    """Most tokens in a micro-batch. A longer row or group is checkpointed. Default: what the GPU's memory holds."""
    checkpoint_minutes: Annotated[NonNegativeFloat, UNKEYED] = 10.0
    """How often the state that a restart resumes from is saved."""


class _Result(BaseModel):
    summary: Summary
    marks: list[Mark]


def _no_engine() -> NoReturn:
    raise AssertionError("training starts no engine")


def launch(train: Callable[[S, Attempt], Summary], settings: S, attempt: Attempt, processes: int = 0) -> Summary:
    processes = processes or min(visible_gpus(), attempt.step.gpus)
    if processes <= 1:
        return train(settings, attempt)
    (attempt.folder / _CALL).write_bytes(pickle.dumps((train, settings, replace(attempt, engine=_no_engine))))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    # torchrun would give each process one thread, which is slow for tokenising and for an offloaded optimiser.
    threads = {"OMP_NUM_THREADS": str(max(min((os.cpu_count() or 1) // processes, CPUS_PER_GPU), 1))}
    command = [*torchrun, f"--nproc-per-node={processes}", "-m", __name__, str(attempt.folder)]
    status = subprocess.call(command, env=threads | dict(os.environ))
    if failure := read_record(attempt.folder / _FAILURE, Failure):
        raise UserError(failure.message) if failure.permanent else RuntimeError(failure.message)
    result = read_record(attempt.folder / _RESULT, _Result)
    if result is None:
        raise RuntimeError(f"torchrun exited with status {status}")
    attempt.marks = result.marks
    return result.summary


def _run_rank(folder: Path) -> None:
    train, settings, attempt = pickle.loads((folder / _CALL).read_bytes())
    try:
        summary = train(settings, attempt)
    except Exception as error:
        if not (folder / _FAILURE).exists():  # the first is the cause, and the others only lost their peer
            write_record(folder / _FAILURE, Failure.of(error))
        raise
    if os.environ["RANK"] == "0":
        write_record(folder / _RESULT, _Result(summary=summary, marks=attempt.marks))


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))
