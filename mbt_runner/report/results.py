"""Turns an experiment's finished steps into a report: estimates, their ranks, and what was left out."""

from collections import defaultdict
from functools import cache
from statistics import stdev

import numpy as np

from mbt_runner.experiment import CellRecord, Experiment, View, ViewRow
from mbt_runner.graph import with_ancestors
from mbt_runner.ready import given_up
from mbt_runner.report.bootstrap import RESAMPLES, interval, within_noise
from mbt_runner.report.costs import use_by_model
from mbt_runner.report.equations import Floats
from mbt_runner.report.measure import OWN, Measured, Measurer, Statistic, against_base
from mbt_runner.report.metrics import METRICS, Metric, rubrics_for
from mbt_runner.report.model import Estimate, Report, Result, ResultRow
from mbt_stages.store import Store

_DOUBTFUL_JUDGE = 0.1


def rank(metric: Metric, rivals: list[tuple[Estimate, Floats]]) -> None:
    """Marks the best, the second best, and those within noise of the best. Values that print alike tie."""
    merits = [metric.better * round(estimate.value, estimate.decimals(metric)) for estimate, _ in rivals]
    podium = sorted(set(merits), reverse=True)[:2]
    if len(podium) < 2:
        return
    if (
        metric.against_base and metric.family == "accuracy"
    ):  # AES, as in the paper: to be the least worse than base is no distinction
        podium = [merit for merit in podium if merit > 0]
    for merit, (estimate, draws) in zip(merits, rivals, strict=True):
        estimate.rank = 1 if merit in podium[:1] else 2 if merit in podium else None
        if podium and estimate.rank != 1:
            estimate.within_noise = within_noise(draws, rivals[merits.index(podium[0])][1])


class Results:
    def __init__(self, store: Store, experiment: Experiment, resamples: int = RESAMPLES) -> None:
        self._store, self._experiment = store, experiment
        self._finished = store.finished()
        self._failed = given_up(store.failures())
        self._measurer = Measurer(store, self._finished, resamples)
        self._cells = {cell.identity: cell for cell in experiment.cells}
        self._seeds: dict[tuple[str, str], list[CellRecord]] = defaultdict(list)
        for cell in experiment.cells:
            self._seeds[cell.scale, cell.method].append(cell)
        self._measured, self._manifest = cache(self._measure), cache(store.manifest)
        self._statistics, self._bases = cache(self._compute), experiment.bases()

    def report(self) -> Report:
        return Report(name=self._experiment.name, results=[self.result(view) for view in self._experiment.views])

    def values(self, cell: CellRecord) -> dict[str, float]:
        """Every metric that a cell has so far, as `DATASET/METRIC`."""
        base = self._bases.get(cell.identity)
        return {
            f"{dataset}/{metric.removeprefix(OWN)}": float(statistic.draws[0])
            for dataset in cell.evaluations
            for metric, statistic in self._statistics(cell.identity, base and base.method, dataset).items()
            if metric in METRICS or metric.startswith(OWN)
        }

    def _measure(self, cell: tuple[str, str, int], dataset: str) -> Measured | None:
        evaluation = self._cells[cell].evaluations.get(dataset) if cell in self._cells else None
        return self._measurer.measure(evaluation) if evaluation else None

    def _compute(self, cell: tuple[str, str, int], base_label: str | None, dataset: str) -> dict[str, Statistic]:
        """All of a cell's that are finished and defined."""
        if not (own := self._measured(cell, dataset)):
            return {}
        base = base_label and self._measured((cell[0], base_label, cell[2]), dataset)
        found = own.statistics | (against_base(own, base) if base else {})
        return {name: statistic for name, statistic in found.items() if not np.isnan(statistic.draws[0])}

    def result(self, view: View) -> Result:
        rows, notes, used = [], [], set[str]()
        rivals: dict[tuple[str, str, str | None, str], list[tuple[Estimate, Floats]]] = defaultdict(list)
        for row in view.rows:
            rows.append(ResultRow(**dict(row), values={dataset: {} for dataset in view.datasets}))
            cells = self._seeds[row.scale, row.method]
            notes += self._notes(view, row, used)
            for dataset, values in rows[-1].values.items():
                statistics = [self._statistics(cell.identity, row.base, dataset) for cell in cells]
                for metric in view.metrics:
                    name = OWN * (metric in view.own_metrics) + metric
                    by_seed = [own[name] for own in statistics if name in own]
                    if not by_seed:
                        continue
                    values[metric], draws = _estimate(by_seed, self._paper_value(row, dataset, metric))
                    if not row.hidden:
                        rivals[metric, row.scale, row.group, dataset].append((values[metric], draws))
                    if len(by_seed) < len(cells):
                        where = f"{row.scale}/{row.method}/{dataset}"
                        notes.append(f"{where} {metric} has {len(by_seed)} of {len(cells)} seeds")
        if view.compares and len({(row.scale, row.base) for row in view.rows}) > len({row.scale for row in view.rows}):
            notes += [f"{row.method} is compared with {row.base}" for row in view.rows if row.method != row.base]
        served = (self._manifest(key) for key in sorted(used) if self._experiment.steps[key].endpoint)
        so_far = "" if used <= self._finished else ", in the steps that have finished"
        for model, use in use_by_model(filter(None, served)).items():
            notes.append(f"{model} used {use.prompt_tokens:,} prompt and {use.output_tokens:,} output tokens{so_far}")
        for (metric, *_), found in rivals.items():
            rank(view.metric(metric), found)
        evaluations = self._seeds[view.rows[0].scale, view.rows[0].method][0].evaluations
        loads = {dataset: self._manifest(evaluations[dataset].questions) for dataset in view.datasets}
        questions = {dataset: load.summary.rows for dataset, load in loads.items() if load}
        return Result(**dict(view) | {"rows": rows}, questions=questions, notes=list(dict.fromkeys(notes)))

    def _paper_value(self, row: ViewRow, dataset: str, metric: str) -> float | None:
        def reported(label: str | None) -> dict[str, float]:
            return self._seeds[row.scale, label or ""][0].evaluations[dataset].paper

        value = reported(row.method).get(metric)
        return None if value is not None and METRICS[metric].against_base and not reported(row.base) else value

    def _notes(self, view: View, row: ViewRow, used: set[str]) -> list[str]:
        """About the steps that this row of this table rests on, which are added to `used`."""
        ends, notes, rubrics = [], [], rubrics_for(view.metrics, has_judge=True)
        for cell in self._seeds[row.scale, row.method]:
            for dataset in view.datasets:
                evaluation = cell.evaluations[dataset]
                ends += [evaluation.score, *(key for name, key in evaluation.judges.items() if name in rubrics)]
                ends += [key for name, key in evaluation.own.items() if name in view.metrics]
                doubt = self._statistics(cell.identity, row.base, dataset).get("exact_but_judged_wrong")
                if "answer" in rubrics and doubt and doubt.draws[0] > _DOUBTFUL_JUDGE:
                    name = self._experiment.steps[evaluation.judges["answer"]].name
                    wrong = round(doubt.draws[0] * doubt.n)
                    notes.append(f"{name} called {wrong} of {doubt.n} exact matches wrong. Check the judge")
        if row.phases and "mqi" in rubrics:
            who = "Every row" if all(other.phases == row.phases for other in view.rows) else row.method
            listed = ", ".join(f"P{number} {name}" for number, name in row.phases.items())
            notes.append(f"{who} is rated on phases that are not the paper's: {listed}")
        keys = with_ancestors(self._experiment.steps, ends)
        used.update(keys)
        return [note for key in keys for note in self._step_notes(key)] + notes

    def _step_notes(self, key: str) -> list[str]:
        name = self._experiment.steps[key].name
        if not (manifest := self._manifest(key)):
            return [f"{name} failed"] if key in self._failed else []
        return [f"{name} {remark}" for remark in manifest.summary.remarks]


def _estimate(by_seed: list[Statistic], paper: float | None) -> tuple[Estimate, Floats]:
    draws = np.mean([statistic.draws for statistic in by_seed], axis=0)
    low, high = interval(draws)
    spread = stdev(float(statistic.draws[0]) for statistic in by_seed) if len(by_seed) > 1 else None
    n = min(statistic.n for statistic in by_seed)
    return Estimate(value=draws[0], low=low, high=high, n=n, spread=spread, paper=paper), draws
