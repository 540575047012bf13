"""What the page shows of an experiment's rows beyond their tables: accuracy against length, curves, and costs."""

from dataclasses import dataclass
from functools import cache

from mbt_runner.experiment import CellRecord, Experiment
from mbt_runner.graph import with_ancestors
from mbt_runner.report.costs import Use, use_by_model, use_of
from mbt_runner.report.metrics import METRICS
from mbt_runner.report.panels import Curves, Panel, Plane
from mbt_runner.report.results import Results
from mbt_stages.files import read_lines
from mbt_stages.store import METRICS as POINTS
from mbt_stages.store import Store
from mbt_stages.work import Manifest

MOST_ROWS = 200
_CURVES = {("sft", "loss"): "SFT loss", ("grpo", "reward"): "GRPO reward", ("grpo", "tokens"): "GRPO output tokens"}
_PARTS = ("Traces", "SFT", "GRPO", "Answers", "Judging")


def shown_cells(experiment: Experiment) -> list[CellRecord]:
    """The first seed of each row that a table shows."""
    shown = {(row.scale, row.method) for view in experiment.views for row in view.rows if not row.hidden}
    first: dict[tuple[str, str], CellRecord] = {}
    for cell in experiment.cells:
        first.setdefault((cell.scale, cell.method), cell)
    return [cell for row, cell in first.items() if row in shown]


def trade_offs(results: Results, experiment: Experiment, cells: list[CellRecord]) -> list[Panel]:
    """By the judge's verdict where every row has one, and else by exact match."""
    rows, found = {(row.scale, row.method): row for view in experiment.views for row in view.rows}, list[Panel]()
    for scale in dict.fromkeys(cell.scale for cell in cells):
        alike = [cell for cell in cells if cell.scale == scale]
        for dataset in dict.fromkeys(name for cell in alike for name in cell.evaluations):
            own = [rows[scale, cell.method] for cell in alike if dataset in cell.evaluations]
            wanted = {"rows": own, "datasets": [dataset], "metrics": ["em", "llm", "len"]}
            result = results.result(experiment.views[0].model_copy(update=wanted))
            if values := {row.method: row.values[dataset] for row in result.rows if "len" in row.values[dataset]}:
                y = "llm" if all("llm" in row for row in values.values()) else "em"
                points = {method: (row["len"], row[y]) for method, row in values.items()}
                found.append(Plane(f"{dataset}, {scale}", "Mean output tokens", f"{METRICS[y].title} (%)", points))
    return found


def _own_training(experiment: Experiment, cell: CellRecord) -> dict[str, str]:
    """By stage. A row may start from another's model, whose training is drawn under that one's name."""
    found, key = dict[str, str](), cell.checkpoint
    for stage in ("grpo", "sft"):
        if key and stage in cell.params and (model := experiment.steps[key].model):
            found[stage], key = key, model.weights.step
    return found


def curves(store: Store, experiment: Experiment, cells: list[CellRecord]) -> list[Panel]:
    lines: dict[tuple[str, str], dict[str, dict[int, float]]] = {}
    for cell in cells:
        trained = _own_training(experiment, cell)
        for (stage, name), label in _CURVES.items():
            # A resumed training repeats the updates after its checkpoint, and the later point stands.
            points = read_lines(store.step(trained[stage]).glob(POINTS)) if stage in trained else ()
            if line := {point["step"]: point["values"][name] for point in points if name in point["values"]}:
                lines.setdefault((cell.scale, label), {})[cell.method] = dict(sorted(line.items()))
    scales = dict.fromkeys(cell.scale for cell in cells)
    return [Curves(at, label, lines[at, label]) for at in scales for label in _CURVES.values() if (at, label) in lines]


@dataclass(frozen=True)
class Costs:
    unit: str
    parts: tuple[str, ...]
    rows: list[tuple[CellRecord, list[float]]]
    total: float
    """Of every seed, with each step counted once."""
    on_cpu: bool
    served: dict[str, Use]


def costs(store: Store, experiment: Experiment, cells: list[CellRecord]) -> Costs:
    manifest = cache(store.manifest)

    def by_part(cell: CellRecord) -> list[float]:
        tuning = set(with_ancestors(experiment.steps, filter(None, [cell.checkpoint])))
        parts: dict[str, list[Manifest]] = {part: [] for part in _PARTS}
        for found in filter(None, map(manifest, cell.steps)):
            stage = found.step.stage
            of_tuning = stage.upper() if found.step.kind == "training" else "Traces"
            parts[of_tuning if found.step.key in tuning else "Judging" if stage == "judge" else "Answers"].append(found)
        return [use_of(own).gpu_hours * scale for own in parts.values()]

    rows = {(cell.scale, cell.method) for cell in cells}
    keys = {key for cell in experiment.cells if (cell.scale, cell.method) in rows for key in cell.steps}
    every = list(filter(None, map(manifest, keys)))
    total = use_of(every).gpu_hours
    unit, scale = ("GPU-hours", 1) if total >= 1 else ("GPU-minutes", 60)
    on_cpu = any(found.step.gpus and "gpu" not in found.hardware for found in every)
    return Costs(unit, _PARTS, [(cell, by_part(cell)) for cell in cells], total * scale, on_cpu, use_by_model(every))
