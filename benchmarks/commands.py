"""Commands that a user waits for, timed from the shell."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.figure import Figure
from benchmarks.stores import finished_store
from mbt_runner import tracker
from mbt_runner.report.kept import kept_report
from mbt_stages.store import Store
from support import MBT_RUN, SPECS

_RUNS = 5


def seconds_of(*arguments: object, runs: int = _RUNS) -> float:
    """The median."""
    times, environment = [], os.environ | {"HF_HUB_OFFLINE": "1"}
    for _ in range(runs):
        began = time.perf_counter()
        subprocess.run([MBT_RUN, *map(str, arguments)], env=environment, capture_output=True, check=True)
        times.append(time.perf_counter() - began)
    return median(times)


def _finished(root: Path, spec: Path, settings: list[str]) -> list[object]:
    """A spec's arguments for a store in which an `apply` has done all."""
    experiment = finished_store(root, spec, settings)
    tracker.send(Store(root), experiment)
    kept_report(Store(root), experiment)
    return [spec, "--runtime", "local", "--store", root, *(f"--set={setting}" for setting in settings)]


def commands(folder: Path, large: bool) -> Iterator[Figure]:
    whole, table = SPECS / "all.yaml", _finished(folder / "table1", SPECS / "table1.yaml", [])
    finished_store(folder / "all", whole, [], times=0.01)
    timed: dict[str, list[object]] = {
        "--help": ["--help"],
        "validate all.yaml": ["validate", whole],
        "plan all.yaml, empty store": ["plan", whole, "--runtime", "local", "--store", folder / "empty"],
        "plan all.yaml, finished store": ["plan", whole, "--runtime", "local", "--store", folder / "all"],
        "apply table1.yaml with nothing to do": ["apply", *table],
    }
    for name, arguments in timed.items():
        yield Figure(name, 1 / (seconds := seconds_of(*arguments)), 1, f"{seconds:.2f} s against a limit of 1 s")
    if large:
        wider = _finished(folder / "wider", SPECS / "table1.yaml", [f"seeds={json.dumps(list(range(10)))}"])
        for command in ("validate", "plan", "apply"):
            usual, tenfold = (seconds_of(command, *arguments, runs=3) for arguments in (table, wider))
            detail = f"{tenfold:.2f} s for 240 cells against {usual:.2f} s for 24"
            yield Figure(f"{command} at ten times the cells", 10 * usual / tenfold, 1, detail)
