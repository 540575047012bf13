"""Turns a spec into its rehearsal: one cell of each kind, under a name of its own."""

from dataclasses import replace

from mbt_runner.experiment import showing_only
from mbt_runner.spec.cell import Cell
from mbt_runner.spec.load import SMOKE_SUFFIX, LoadedSpec
from mbt_stages.stages.load import SMOKE_LONGEST, SMOKE_ROWS

_EVALUATION_TOKENS = 4096
"""A model that has had two updates may loop, and at the real cap each loop takes minutes."""


def smoke_name(name: str) -> str:
    return name.removesuffix(SMOKE_SUFFIX)[: 63 - len(SMOKE_SUFFIX)] + SMOKE_SUFFIX


def _shortened(cell: Cell) -> Cell:
    cap = min(cell.decoding.max_tokens, _EVALUATION_TOKENS)
    return replace(cell, decoding=cell.decoding.model_copy(update={"max_tokens": cap}))


def rehearsal(loaded: LoadedSpec) -> LoadedSpec:
    """Further seeds, and further values of a swept number, would run the same code on the same models."""
    kinds: dict[object, Cell] = {}
    for cell in loaded.cells:
        pruner = cell.recipe.prune and getattr(cell, cell.recipe.prune).model.model_dump_json()
        kind = (cell.scale, cell.row.stem, bool(cell.row.swept), cell.recipe, cell.imported, pruner, cell.grpo.reward)
        kinds.setdefault((*kind, cell.sft.gpus, cell.grpo.gpus), cell)
    cells = [_shortened(cell) for cell in kinds.values()]
    views = [
        view.model_copy(update={"title": f"{view.heading} (smoke run, not a result)"})
        for view in showing_only(loaded.views, {(cell.scale, cell.label) for cell in cells})
    ]
    # The longest rows may not fit a context that nearly all others do. They are then counted, and fail nothing.
    share = min(loaded.spec.max_failed_share + SMOKE_LONGEST / SMOKE_ROWS, 1)
    parts = [part.model_copy(update={"max_failed_share": share}) for part in loaded.parts]
    return replace(loaded, name=smoke_name(loaded.name), parts=parts, views=views, cells=cells, smoke=True)
