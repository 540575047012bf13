"""A report as data: what the store answers, and what every format lays out."""

from typing import Literal

from pydantic import BaseModel

from mbt_runner.experiment import View, ViewRow
from mbt_runner.report.metrics import METRICS, Metric


class Estimate(BaseModel):
    value: float
    """The mean over seeds."""
    low: float
    high: float
    n: int
    """The fewest questions that a seed had."""
    spread: float | None = None
    """The standard deviation over seeds, if there are several."""
    paper: float | None = None
    rank: Literal[1, 2] | None = None
    within_noise: bool = False
    """It is not the best, but its difference from the best may be chance."""

    def decimals(self, metric: Metric) -> int:
        """As printed. A count has one, once it is a mean over seeds."""
        return metric.decimals or int(metric == METRICS["degen"] and self.spread is not None)


class ResultRow(ViewRow):
    values: dict[str, dict[str, Estimate]]
    """By dataset and metric. What is unfinished or undefined is absent."""


class Result(View):
    rows: list[ResultRow]  # type: ignore[assignment]
    questions: dict[str, int]
    """How many each dataset has, once it is loaded."""
    notes: list[str]

    @property
    def shown(self) -> list[ResultRow]:
        return [row for row in self.rows if not row.hidden]

    @property
    def is_empty(self) -> bool:
        return not any(values for row in self.shown for values in row.values.values())


class Report(BaseModel):
    name: str
    results: list[Result]
