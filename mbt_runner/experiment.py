"""The record of an applied spec. The scheduler and the report read this, never the spec."""

from typing import Any

from pydantic import BaseModel

from mbt_stages.model import Key
from mbt_stages.work import FORMAT, Step


class Evaluation(BaseModel):
    """The steps that evaluate one cell on one dataset."""

    outputs: Key
    score: Key
    judge: Key | None = None


class CellRecord(BaseModel):
    scale: str
    method: str
    seed: int
    is_base: bool
    params: dict[str, Any]
    steps: list[Key]
    """All that it needs, each after its inputs."""
    checkpoint: Key | None
    evaluations: dict[str, Evaluation]
    wanted: bool = True
    """Off for a cell that `--only` or `--skip` left out of the latest `apply`."""

    @property
    def identity(self) -> tuple[str, str, int]:
        return self.scale, self.method, self.seed


class Experiment(BaseModel):
    format: int = FORMAT
    name: str
    spec_digest: str
    datasets: list[str]
    metrics: list[str]
    cells: list[CellRecord]
    steps: dict[Key, Step]

    def wanted_steps(self) -> list[Step]:
        """Each after its inputs."""
        keys = dict.fromkeys(key for cell in self.cells if cell.wanted for key in cell.steps)
        return [self.steps[key] for key in keys]

    def bases(self) -> dict[tuple[str, int], CellRecord]:
        """The cell that others are compared with, by scale and seed. Of several `base` rows it is the first."""
        return {(cell.scale, cell.seed): cell for cell in reversed(self.cells) if cell.is_base}

    def wanting_only(self, part: "Experiment") -> "Experiment":
        """Runs the cells of `part`, and keeps the rest in the table."""
        wanted = {cell.identity for cell in part.cells}
        cells = [cell.model_copy(update={"wanted": cell.identity in wanted}) for cell in self.cells]
        return self.model_copy(update={"cells": cells})
