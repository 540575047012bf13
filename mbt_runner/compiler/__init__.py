"""Expands each cell's recipe into steps."""

from pathlib import Path
from typing import Any

from mbt_runner.capacity import Capacity
from mbt_runner.compiler.builder import Builder
from mbt_runner.compiler.evaluation import evaluate
from mbt_runner.compiler.traces import traces_for
from mbt_runner.compiler.training import grpo_step, sft_step
from mbt_runner.experiment import CellRecord, Experiment, showing_only
from mbt_runner.graph import with_ancestors
from mbt_runner.sources import Sources
from mbt_runner.spec.cells import Cell
from mbt_runner.spec.load import LoadedSpec
from mbt_stages.settings import digest


def spec_digest(loaded: LoadedSpec) -> str:
    """Changes when the spec says something else, and not when its folder moves."""

    def without_folders(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_folders(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(without_folders, value))
        return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value

    said = [part.model_dump(mode="json", exclude={"runtime"}, exclude_unset=True) for part in loaded.parts]
    return digest(without_folders(said), loaded.templates)


def compile_spec(loaded: LoadedSpec, cells: list[Cell], sources: Sources, capacity: Capacity) -> Experiment:
    builder = Builder(loaded, sources, capacity)
    return Experiment(
        name=loaded.name,
        spec_digest=spec_digest(loaded),
        views=showing_only(loaded.views, {(cell.scale, cell.label) for cell in cells}),
        cells=[_cell(builder, cell) for cell in cells],
        steps=builder.graph.steps,
        pins=sources.pins,
    )


def _cell(builder: Builder, cell: Cell) -> CellRecord:
    weights = builder.sources.weights(builder.spec.students[cell.scale])
    if cell.recipe.traces:
        weights = sft_step(builder, cell, traces_for(builder, cell))
    if cell.recipe.grpo:
        weights = grpo_step(builder, cell, weights)
    evaluations = {dataset: evaluate(builder, cell, weights, dataset) for dataset in cell.metrics}
    ends = [key for evaluation in evaluations.values() for key in evaluation.ends]
    return CellRecord(
        scale=cell.scale,
        method=cell.label,
        seed=cell.seed,
        params=_params(builder, cell, is_judged=any(evaluation.judges for evaluation in evaluations.values())),
        steps=with_ancestors(builder.graph.steps, ends),
        checkpoint=weights.step,
        evaluations=evaluations,
    )


def _params(builder: Builder, cell: Cell, is_judged: bool) -> dict[str, Any]:
    spec, recipe = builder.spec, cell.recipe
    return {
        "scale": cell.scale,
        "method": cell.label,
        "seed": cell.seed,
        "formulation": ("r" if recipe.rewrite else "s") if recipe.in_five_phases else None,
        "student": spec.students[cell.scale].model,
        "teacher": spec.teacher.model if spec.teacher and cell.uses_teacher else None,
        "judge": spec.judge.model if spec.judge and is_judged else None,
        "train": spec.train if recipe.trains else None,
        "traces": cell.imported and cell.imported.model_dump(exclude_none=True),
        **{section: getattr(cell, section).model_dump() for section in cell.sections},
    }
