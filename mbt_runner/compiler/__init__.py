"""Expands each cell's recipe into steps."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from mbt_runner.capacity import Capacity
from mbt_runner.compiler.builder import Builder
from mbt_runner.compiler.evaluation import evaluate
from mbt_runner.compiler.traces import TraceSteps
from mbt_runner.compiler.training import grpo_step, sft_step
from mbt_runner.experiment import CellRecord, Experiment, showing_only
from mbt_runner.graph import with_ancestors
from mbt_runner.sources import Sources
from mbt_runner.spec.cell import Cell
from mbt_runner.spec.load import LoadedSpec
from mbt_stages.model import Weights
from mbt_stages.settings import digest

_Tuned = dict[tuple[str, str, int], tuple[Weights, str | None]]


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_folders, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def spec_digest(loaded: LoadedSpec) -> str:
    """Changes when the spec says something else, and not when its folder moves."""
    said = [part.model_dump(mode="json", exclude={"runtime"}, exclude_unset=True) for part in loaded.parts]
    return digest(_without_folders(said), sorted(loaded.templates.values()))


def compile_spec(loaded: LoadedSpec, cells: list[Cell], sources: Sources, capacity: Capacity) -> Experiment:
    builder, tuned = Builder(loaded, sources, capacity), _Tuned()
    return Experiment(
        name=loaded.name,
        spec_digest=spec_digest(loaded),
        views=showing_only(loaded.views, {(cell.scale, cell.label) for cell in cells}),
        cells=[_cell(builder, cell, tuned) for cell in cells],
        steps=builder.graph.steps,
        pins=sources.pins,
    )


def _tune(builder: Builder, cell: Cell, known: _Tuned) -> tuple[Weights, str | None]:
    """A cell's final weights, and its traces."""
    if (identity := (cell.scale, cell.label, cell.seed)) not in known:
        weights = _tune(builder, cell.start, known)[0] if cell.start else builder.sources.weights(cell.student)
        if traces := cell.recipe.traces and TraceSteps(builder, cell, weights).build():
            weights = sft_step(builder, cell, weights, traces)
        known[identity] = grpo_step(builder, cell, weights) if cell.recipe.grpo else weights, traces
    return known[identity]


def _cell(builder: Builder, cell: Cell, tuned: _Tuned) -> CellRecord:
    weights, traces = _tune(builder, cell, tuned)
    evaluations = {dataset: evaluate(builder, cell, weights, dataset) for dataset in cell.metrics}
    ends = [key for evaluation in evaluations.values() for key in evaluation.ends]
    return CellRecord(
        scale=cell.scale,
        method=cell.label,
        seed=cell.seed,
        params=_params(builder, cell, is_judged=any(evaluation.judges for evaluation in evaluations.values())),
        steps=with_ancestors(builder.graph.steps, ends),
        checkpoint=weights.step,
        traces=traces,
        evaluations=evaluations,
    )


def _params(builder: Builder, cell: Cell, is_judged: bool) -> dict[str, Any]:
    spec, recipe = builder.spec, cell.recipe
    phases = {phase.key: f"{phase.name}: {phase.task}" for phase in cell.phases}
    params = {
        "scale": cell.scale,
        "method": cell.label,
        "seed": cell.seed,
        "formulation": ("r" if recipe.rewrite else "s") if recipe.in_five_phases else None,
        "student": cell.student.model,
        "start": cell.start and cell.start.label,
        "teacher": cell.teacher.model if cell.teacher and cell.uses_teacher else None,
        "judge": spec.judge.model if spec.judge and is_judged else None,
        "train": spec.train if recipe.trains else None,
        "recipe": {part: value for part, value in asdict(recipe).items() if value},
        "phases": phases if cell.row.phases else None,
        "traces": cell.imported and cell.imported.model_dump(exclude_none=True),
        **{section: getattr(cell, section).model_dump() for section in cell.sections},
    }
    return dict(_without_folders(params))
