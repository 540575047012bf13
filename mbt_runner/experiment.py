"""The record of an applied spec. The scheduler and the report read this, never the spec."""

from collections.abc import Set
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mbt_runner.graph import with_ancestors
from mbt_runner.pins import Pin
from mbt_runner.report.metrics import METRICS, Metric
from mbt_stages.model import Key
from mbt_stages.rubrics import RubricName
from mbt_stages.work import FORMAT, Step

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Across = Literal["datasets", "scales", "metrics"]


class Evaluation(BaseModel):
    """The steps that evaluate one cell on one dataset."""

    questions: Key
    outputs: Key
    score: Key
    judges: dict[RubricName, Key]
    own: dict[str, Key] = {}
    """The user's metrics, by name."""
    held_out: bool = False
    """None of its questions may be in the training data."""
    paper: dict[str, float]
    """The paper's values, of the metrics for which this is the paper's set-up."""

    @property
    def ends(self) -> list[str]:
        """The steps that metrics are read from."""
        return [self.score, *self.judges.values(), *self.own.values()]


class CellRecord(BaseModel):
    scale: str
    method: str
    seed: int
    params: dict[str, Any]
    steps: list[Key]
    """All that it needs, each after its inputs."""
    checkpoint: Key | None
    traces: Key | None = None
    """Its SFT step trains on these."""
    evaluations: dict[str, Evaluation]
    wanted: bool = True
    """Off for a cell that `--only` or `--skip` left out of the latest `apply`."""

    @property
    def identity(self) -> tuple[str, str, int]:
        return self.scale, self.method, self.seed


class ViewRow(BaseModel):
    scale: str
    method: str
    stem: str
    """The method's label without its swept values."""
    swept: dict[str, str]
    group: str | None
    hidden: bool
    sft: bool
    grpo: bool
    phases: dict[int, str] | None = None
    """Their names by number, if they are not the paper's."""
    base: str | None = None
    """The label of the row that it is compared with."""


class View(BaseModel):
    """What one spec's table and figure show. An experiment has several if its spec includes others."""

    name: str
    title: str | None
    across: Across
    show_training: bool
    datasets: list[str]
    metrics: list[str]
    own_metrics: dict[str, Metric] = {}
    rows: list[ViewRow]

    def metric(self, name: str) -> Metric:
        return self.own_metrics.get(name) or METRICS[name]

    @property
    def heading(self) -> str:
        return self.title or self.name

    @property
    def compares(self) -> bool:
        return any(self.metric(name).against_base for name in self.metrics)


def showing_only(views: list[View], rows: Set[tuple[str, str]]) -> list[View]:
    """The views cut down to these scales and labels. One that has nothing left to show goes."""
    cut = [
        view.model_copy(update={"rows": [row for row in view.rows if (row.scale, row.method) in rows]})
        for view in views
    ]
    return [view for view in cut if not all(row.hidden for row in view.rows)]


class Experiment(BaseModel):
    format: int = FORMAT
    name: Name
    spec_digest: str
    views: list[View]
    cells: list[CellRecord]
    steps: dict[Key, Step]
    pins: dict[str, Pin] = {}
    """So that a colleague's `--update` does not move it."""

    def wanted_keys(self) -> dict[str, None]:
        """Of the steps that results come from."""
        return dict.fromkeys(key for cell in self.cells if cell.wanted for key in cell.steps)

    def has_the_steps_of(self, other: "Experiment") -> bool:
        every = [{key for cell in experiment.cells for key in cell.steps} for experiment in (self, other)]
        return every[0] == every[1] and self.wanted_keys() == other.wanted_keys()

    def wanted_steps(self) -> list[Step]:
        """With those that prepare for them. Each comes after all that it needs."""
        return [self.steps[key] for key in with_ancestors(self.steps, self.wanted_keys())]

    def bases(self) -> dict[tuple[str, str, int], CellRecord]:
        """The cell that each is compared with, in the first table that gives it one."""
        cells = {cell.identity: cell for cell in self.cells}
        labels = {(row.scale, row.method): row.base for view in reversed(self.views) for row in view.rows if row.base}
        found = {(s, m, seed): cells.get((s, labels.get((s, m)) or "", seed)) for s, m, seed in cells}
        return {identity: base for identity, base in found.items() if base}

    def wanting_only(self, part: "Experiment") -> "Experiment":
        """Runs the cells of `part`, and keeps the rest in the table."""
        wanted = {cell.identity for cell in part.cells}
        cells = [cell.model_copy(update={"wanted": cell.identity in wanted}) for cell in self.cells]
        return self.model_copy(update={"cells": cells})
