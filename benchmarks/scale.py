"""Loading, scoring and reporting at the paper's size, and at ten times it."""

import json
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

from benchmarks.figure import Figure, alone
from benchmarks.inputs import bench, questions
from benchmarks.stores import finished_store
from mbt_runner.cli.main import app
from mbt_stages.engines.interface import Completion, Request, Sampling
from mbt_stages.stages import STAGES
from mbt_stages.training.memory import GIB
from mbt_stages.worker import Worker
from models import STUDENT
from support import SPECS, Bench

_TRAINING_ROWS, _QUESTIONS = 90_447, 22_398
_LINEAR = 1.15
"""Ten times the rows may take this much more than ten times as long, for a shared machine's noise."""


def _rows(count: int, tokens: int) -> Iterator[dict[str, object]]:
    return (row | {"_id": f"q{number}"} for number, row in zip(range(count), cycle(questions(2000, tokens))))


def _to_load(folder: Path, times: int) -> None:
    """One JSON array, as HotpotQA comes."""
    bench(folder, _rows(1, 1450), {"model": STUDENT}, methods=["base"])
    with (folder / "data.jsonl").open("w") as file:
        for number, row in enumerate(_rows(times * _TRAINING_ROWS, 1450)):
            file.write(("," if number else "[") + json.dumps(row))
        file.write("]")


class _Instant:
    def complete(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        traces = [" ".join(row["context"][3][1] * 4) for row in questions(500)]
        for request, trace in zip(requests, cycle(traces)):
            yield Completion(request.id, trace, "<answer>Larkgate</answer>", tokens=len(trace) // 4)


def _to_score(folder: Path, times: int) -> None:
    made = bench(folder, _rows(times * _QUESTIONS, 300), {"model": STUDENT}, methods=["base"])
    with patch.object(Worker, "_start_engine", lambda *_: _Instant()):
        made.run(made.step("/answer").key)


def _to_report(folder: Path, times: int) -> None:
    finished_store(folder, SPECS / "all.yaml", [], times)


def _stage(folder: Path, ending: str) -> float:
    settings, attempt = Bench(folder / "store", folder / "spec.yaml").attempt(ending)
    began = time.perf_counter()
    STAGES[attempt.step.stage].run(settings, attempt)
    return time.perf_counter() - began


def _report(folder: Path, _: str) -> float:
    began = time.perf_counter()
    with redirect_stdout(sys.stderr):
        app(["report", "all", "--store", str(folder), "--out", str(folder / "out")], standalone_mode=False)
    return time.perf_counter() - began


def _with_memory(work: Callable[[Path, str], float], folder: Path, ending: str) -> tuple[float, float]:
    """The peak of this process. `getrusage` would include its parent's."""
    seconds, status = work(folder, ending), Path("/proc/self/status").read_text()
    return seconds, int(status.partition("VmHWM:")[2].split()[0]) * 1024 / GIB


def scale(folder: Path, large: bool) -> Iterator[Figure]:
    jobs = (
        ("Loading", _to_load, _stage, "/data"),
        ("Scoring", _to_score, _stage, "/score"),
        ("Reporting", _to_report, _report, ""),
    )
    for name, prepare, work, ending in jobs:
        seconds = []
        for times in (1, 10)[: 1 + large]:
            alone(prepare, folder / name, times)
            took, memory = alone(_with_memory, work, folder / name, ending)
            shutil.rmtree(folder / name)
            seconds.append(took)
            yield Figure(f"{name} at {times}x, memory", 2 / memory, 1, f"{memory:.2f} GiB of 2, in {took:.1f} s")
        if large:
            detail = f"{seconds[1]:.1f} s against {seconds[0]:.1f} s"
            yield Figure(f"{name} at 10x, time", 10 * seconds[0] / seconds[1], 1 / _LINEAR, detail)
    yield Figure(
        "The paper's whole report", 15 / seconds[0], 1, f"{seconds[0]:.1f} s of 15, with every table and figure"
    )


def _page(folder: Path, _: str) -> float:
    began = time.perf_counter()
    with (folder / "report.html").open("w") as file, redirect_stdout(file):
        app(["report", "table1", "--store", str(folder), "--format", "html"], standalone_mode=False)
    return time.perf_counter() - began


def _to_page(folder: Path, times: int) -> None:
    finished_store(folder, SPECS / "table1.yaml", ["metrics=[em, f1, llm, rrp]"], times)


def page(folder: Path, large: bool) -> Iterator[Figure]:
    for times in (1, 10)[: 1 + large]:
        alone(_to_page, store := folder / str(times), times)
        (took, memory), size = alone(_with_memory, _page, store, ""), (store / "report.html").stat().st_size / 1e6
        yield Figure(f"Table 1 as HTML at {times}x, size", 20 / size, 1, f"{size:.1f} MB of 20, in {took:.1f} s")
        yield Figure(f"Table 1 as HTML at {times}x, memory", 2 / memory, 1, f"{memory:.2f} GiB of 2")
