"""Runs a training function in this process, or under torchrun with one process for each GPU of each pod."""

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
from mbt_stages.progress import Failure
from mbt_stages.settings import UNKEYED, Settings
from mbt_stages.team import LEADER_VARIABLE, LeftToPeer, Team
from mbt_stages.work import Summary

SMOKE_UPDATES = 2
_RESULT, _FAILURE = "result.json", "failure.json"
_PORT = 29500


class Placement(Settings):
    """How training is laid out on hardware. None of it changes the batch that an update sees."""

    gpus: Annotated[PositiveInt | None, UNKEYED] = None
    """It must divide the rows or prompts of an update. Default: four, as far as the model and the budget allow."""
    micro_batch_tokens: Annotated[PositiveInt | None, UNKEYED] = None
    """Most tokens in a micro-batch. A longer row or group is checkpointed. Default: what the GPU's memory holds."""
    checkpoint_minutes: Annotated[NonNegativeFloat, UNKEYED] = 10.0
    """How often the state that a restart resumes from is saved."""


class _Result(BaseModel):
    summary: Summary
    marks: list[Mark]


def _no_engine() -> NoReturn:
    raise AssertionError("training starts no engine")


def _meeting(team: Team | None) -> list[str]:
    if team is None:
        return ["--standalone", "--local-addr=127.0.0.1"]
    leader = [f"--master-addr={os.environ[LEADER_VARIABLE]}", f"--master-port={_PORT}"]
    return [f"--nnodes={team.size}", f"--node-rank={team.pod}", *leader]


def launch(train: Callable[[S, Attempt], Summary], settings: S, attempt: Attempt, processes: int = 0) -> Summary:
    """`processes` is for each pod."""
    team, folder = attempt.team, attempt.folder
    processes = processes or max(min(visible_gpus(), attempt.step.gpus // (team.size if team else 1)), 1)
    if processes == 1 and not team:
        return train(settings, attempt)
    if not attempt.pod:  # from before the Job was suspended. No process starts until this pod's torchrun has.
        (folder / _FAILURE).unlink(missing_ok=True)
        (folder / _RESULT).unlink(missing_ok=True)
    call = folder / f"call-{attempt.pod}.pickle"
    call.write_bytes(pickle.dumps((train, settings, replace(attempt, engine=_no_engine))))
    torchrun = [sys.executable, "-m", "torch.distributed.run", *_meeting(team), f"--nproc-per-node={processes}"]
    # torchrun would give each process one thread, which is slow for tokenising and for an offloaded optimiser.
    threads = {"OMP_NUM_THREADS": str(max(min((os.cpu_count() or 1) // processes, CPUS_PER_GPU), 1))}
    status = subprocess.call([*torchrun, "-m", __name__, str(call)], env=threads | dict(os.environ))
    if failure := read_record(folder / _FAILURE, Failure):
        raise UserError(failure.message) if failure.permanent else RuntimeError(failure.message)
    if attempt.pod and not status:
        raise LeftToPeer
    if attempt.pod or (result := read_record(folder / _RESULT, _Result)) is None:
        raise RuntimeError(f"torchrun exited with status {status}")
    attempt.marks = result.marks
    return result.summary


def _run_rank(call: Path) -> None:
    train, settings, attempt = pickle.loads(call.read_bytes())
    try:
        summary = train(settings, attempt)
    except Exception as error:
        if not (attempt.folder / _FAILURE).exists():  # the first is the cause, and the others only lost their peer
            write_record(attempt.folder / _FAILURE, Failure.of(error))
        raise
    if os.environ["RANK"] == "0":
        write_record(attempt.folder / _RESULT, _Result(summary=summary, marks=attempt.marks))


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))
