"""Computes an experiment's metrics from whichever of its steps are finished."""

from statistics import fmean
from typing import NamedTuple

from pydantic import BaseModel

from mbt_runner.experiment import CellRecord, Evaluation, Experiment
from mbt_runner.report.metrics import METRICS
from mbt_stages.metrics import aes
from mbt_stages.store import Store


class Value(NamedTuple):
    value: float
    n: int


class ReportRow(BaseModel):
    scale: str
    method: str
    values: dict[str, dict[str, Value]]
    """By dataset and metric: the mean over seeds, and the fewest questions that a seed had."""
    notes: list[str]


class Report(BaseModel):
    name: str
    spec_digest: str
    datasets: list[str]
    metrics: list[str]
    rows: list[ReportRow]


class Results:
    def __init__(self, store: Store, experiment: Experiment) -> None:
        self._store, self._experiment = store, experiment
        self._finished, self._bases = store.finished(), experiment.bases()
        self._measured: dict[tuple[str, str | None], dict[str, Value]] = {}

    def values(self, cell: CellRecord, dataset: str) -> dict[str, Value]:
        """Every metric that can be had so far."""
        own = self._measure(cell.evaluations[dataset])
        base_cell = self._bases.get((cell.scale, cell.seed))
        base = self._measure(base_cell.evaluations[dataset]) if base_cell else {}
        values = {name: value for name, value in own.items() if not METRICS[name].against_base}
        for name in own.keys() - values.keys():
            if name in base and "len" in own and "len" in base:
                score = aes(own[name].value, own["len"].value, base[name].value, base["len"].value)
                if score is not None:
                    values[name] = Value(score, own[name].n)
        return values

    def report(self) -> Report:
        experiment = self._experiment
        seeds: dict[tuple[str, str], list[CellRecord]] = {}
        for cell in experiment.cells:
            seeds.setdefault((cell.scale, cell.method), []).append(cell)
        scales = list(dict.fromkeys(scale for scale, _ in seeds))
        rows = sorted(map(self._row, seeds.values()), key=lambda row: scales.index(row.scale))
        return Report(rows=rows, **experiment.model_dump(include={"name", "spec_digest", "datasets", "metrics"}))

    def _measure(self, evaluation: Evaluation) -> dict[str, Value]:
        if (evaluation.score, evaluation.judge) not in self._measured:
            values: dict[str, Value] = {}
            for source, key in (("score", evaluation.score), ("judge", evaluation.judge)):
                rows = [row for row in self._store.rows(key) if not row.get("error")] if key in self._finished else []
                if rows:
                    values |= {n: Value(m.compute(rows), len(rows)) for n, m in METRICS.items() if m.source == source}
            self._measured[evaluation.score, evaluation.judge] = values
        return self._measured[evaluation.score, evaluation.judge]

    def _row(self, cells: list[CellRecord]) -> ReportRow:
        row = ReportRow(scale=cells[0].scale, method=cells[0].method, values={}, notes=self._left_out(cells))
        for dataset in self._experiment.datasets:
            by_seed = [self.values(cell, dataset) for cell in cells]
            row.values[dataset] = {}
            for metric in self._experiment.metrics:
                if found := [values[metric] for values in by_seed if metric in values]:
                    row.values[dataset][metric] = Value(fmean(v.value for v in found), min(v.n for v in found))
                    if len(found) < len(cells):
                        row.notes.append(
                            f"{row.scale}/{row.method}/{dataset} {metric} has {len(found)} of {len(cells)} seeds"
                        )
        return row

    def _left_out(self, cells: list[CellRecord]) -> list[str]:
        notes = []
        for key in dict.fromkeys(key for cell in cells for key in cell.steps if key in self._finished):
            manifest = self._store.manifest(key)
            if manifest and (dropped := manifest.summary.dropped):
                total = manifest.summary.rows + sum(dropped.values())
                reasons = ", ".join(f"{reason}: {count}" for reason, count in dropped.items())
                notes.append(
                    f"{self._experiment.steps[key].name} left out {sum(dropped.values())} of {total} ({reasons})"
                )
        return notes
