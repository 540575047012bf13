"""A stage's view of the world while it runs a step."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from mbt_stages.engines.interface import Engine
from mbt_stages.files import Row, append_line, read_record, write_record
from mbt_stages.model import Model
from mbt_stages.progress import Tally
from mbt_stages.settings import Settings
from mbt_stages.store import METRICS, Store
from mbt_stages.team import Team
from mbt_stages.work import Kind, Step, Summary

S = TypeVar("S", bound=Settings)


class Mark(NamedTuple):
    time: float
    share: float


@dataclass
class Attempt:
    """One try at a step. It writes only its own folder, and may read those of earlier tries."""

    store: Store
    job: str
    step: Step
    folder: Path
    engine: Callable[[], Engine]
    """Starts the Job's engine on first use."""
    team: Team | None = None
    """For a Job of several pods."""
    started: float = field(default_factory=time.time)
    _reported: float = 0.0
    _counts: tuple[int, int, int] = (0, 0, 0)
    _held_before: float = 0.0
    marks: list[Mark] = field(default_factory=list)
    """Its first progress, and its latest."""

    def __post_init__(self) -> None:
        if before := read_record(self._tally, Tally):  # a gang that was suspended goes on in the same folder
            self._held_before = before.gpu_seconds

    @property
    def output(self) -> Path:
        """What is written here is published."""
        return self.folder / "output"

    @property
    def model(self) -> Model:
        assert self.step.model, f"{self.step.name} loads no model"
        return self.step.model

    def rows(self, role: str, columns: list[str] | None = None) -> Iterator[Row]:
        return self.store.rows(self.step.inputs[role], columns)

    def count(self, role: str) -> int:
        return sum(1 for _ in self.rows(role, ["id"]))

    def with_questions(self, role: str, columns: list[str] | None = None) -> Iterator[tuple[Row, Row]]:
        """Each row of an input, after its question. Every stage keeps the questions' order, so both are streamed."""
        questions = self.rows("questions", columns)
        question = next(questions)
        for row in self.rows(role):
            while question["id"] != row["id"]:
                question = next(questions)
            yield question, row

    def left_behind(self, pattern: str) -> list[Path]:
        """Matching files of every try at this step, oldest try first."""
        return sorted(self.folder.parent.glob(f"*/{pattern}"))

    def progress(self, done: int, total: int, inherited: int = 0) -> None:
        """The step's pace is taken from the first call on, so that should follow loading and compiling."""
        self.marks[1:] = [Mark(time.monotonic(), done / max(total, 1))]
        self._counts = done, inherited, total
        self.pulse()

    def pulse(self) -> None:
        """Says that work is getting done. A Job that falls silent is restarted."""
        if time.monotonic() - self._reported > 1:
            self.write_tally()

    def write_tally(self) -> None:
        if self.pod and self.step.kind == "training":  # a gang's first pod counts for all
            return
        self._reported, (done, inherited, total) = time.monotonic(), self._counts
        tally = Tally(
            job=self.job,
            pod=self.pod,
            gpu_seconds=self._held_before + (time.time() - self.started) * self.step.gpus,
            done=done,
            inherited=inherited,
            total=total,
            rate=total / self.working_seconds if self.working_seconds else 0,
        )
        write_record(self._tally, tally)

    @property
    def pod(self) -> int:
        return self.team.pod if self.team else 0

    @property
    def _tally(self) -> Path:
        return self.folder / f"tally-{self.pod}.json"

    @property
    def working_seconds(self) -> float | None:
        """How long the whole step takes at this attempt's pace."""
        return next(
            ((b.time - a.time) / (b.share - a.share) for a, b in pairwise(self.marks) if b.share > a.share), None
        )

    def log(self, at: int, values: dict[str, float]) -> None:
        """Adds a point to the step's curves."""
        append_line(self.folder / METRICS, {"step": at, "time": time.time(), "values": values})


@dataclass(frozen=True)
class Stage(Generic[S]):
    name: str
    version: int
    """Raise it when the same settings and inputs would give another result. It is part of the key."""
    kind: Kind
    settings: type[S]
    run: Callable[[S, Attempt], Summary]
