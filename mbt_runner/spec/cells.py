"""Expands a spec's scales, methods, sweeps and seeds into cells."""

import math
from collections.abc import Collection, Iterator
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mbt_runner.experiment import ViewRow
from mbt_runner.recipes import Recipe
from mbt_runner.spec.cell import SECTIONS, Cell, sections_used
from mbt_runner.spec.entries import imported_by, recipe_of
from mbt_runner.spec.functions import split_function
from mbt_runner.spec.methods import MethodEntry
from mbt_runner.spec.phases import changed
from mbt_runner.spec.problems import Location, SpecError, problems_in
from mbt_runner.spec.schema import Spec
from mbt_stages.errors import suggest
from mbt_stages.phases import PHASES

MAX_CELLS, MAX_ROUNDS = 10_000, 20
_SHORT_NAMES = {
    "sft.learning_rate": "lr",
    "sft.batch_size": "batch",
    "tokenskip.ratio": "ratio",
    "limopro.drop": "drop",
    "grpo.reward": "reward",
}
_Cells = dict[tuple[str, str, int], Cell]


def check_names(names: list[Any], valid: Collection[str] | None, kind: str, where: Location) -> None:
    """Each must be listed once, and be one of `valid` if that is given."""
    seen = set()
    for index, name in enumerate(names):
        if valid is not None and name not in valid:
            raise SpecError((*where, index), f"unknown {kind} '{name}'. {suggest(name, valid)}")
        if name in seen:
            raise SpecError((*where, index), f"the {kind} '{name}' is listed twice. Remove one.")
        seen.add(name)


def show_setting(value: Any) -> str:
    if isinstance(value, float) and 0 < value < 0.01:  # 1e-5 and 1e-4, as the paper writes them
        digits, exponent = f"{value:e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return Path(value).name if isinstance(value, str) and split_function(value) else str(value)


def _sections(spec: Spec, entry: MethodEntry, recipe: Recipe, swept: dict[str, Any], where: Location) -> dict[str, Any]:
    """Each section of settings: the spec's, then the entry's, then the sweep's."""
    sections = {}
    used = sections_used(recipe, bool(entry.traces), entry.teacher or spec.teacher)
    names = [f"{section}.{name}" for section in used for name in type(getattr(spec, section)).model_fields]
    for name in swept:
        if name not in names:
            raise SpecError((*where, "sweep", name), f"this method has no such setting. {suggest(name, names)}")
    for section in SECTIONS:
        shared, own = getattr(spec, section), getattr(entry, section)
        if own and section not in used:
            raise SpecError((*where, section), f"`{entry.method or entry.label}` does not use it. Remove it.")
        if not own and not swept:
            sections[section] = shared
            continue
        values = shared.model_dump(exclude_unset=True) | (own.model_dump(exclude_unset=True) if own else {})
        values |= {name.partition(".")[2]: value for name, value in swept.items() if name.startswith(f"{section}.")}
        try:
            sections[section] = type(shared).model_validate(values)
        except ValidationError as invalid:
            problem = problems_in(invalid)[0]
            raise SpecError((*where, "sweep", f"{section}.{problem.location[0]}"), str(problem)) from invalid
    return sections


def _check_batches(cell: Cell, entry: MethodEntry, where: Location) -> None:
    def at(section: str) -> Location:
        return (*where, section) if getattr(entry, section) or entry.sweep else (section,)

    sft, grpo = cell.sft, cell.grpo
    if cell.recipe.traces and sft.gpus and sft.batch_size % sft.gpus:
        raise SpecError(at("sft"), f"`gpus` ({sft.gpus}) must divide `batch_size` ({sft.batch_size}).")
    if cell.recipe.grpo and grpo.batch_size % grpo.prompts_per_update:
        raise SpecError(at("grpo"), f"`update_size` ({grpo.update_size}) must divide `batch_size` ({grpo.batch_size}).")
    if cell.recipe.grpo and grpo.gpus and grpo.prompts_per_update % grpo.gpus:
        raise SpecError(at("grpo"), f"`gpus` ({grpo.gpus}) must divide an update's {grpo.prompts_per_update} prompts.")


def _start(entry: MethodEntry, earlier: _Cells, scale: str, seed: int, where: Location) -> Cell | None:
    if entry.start is None:
        return None
    if entry.model:
        raise SpecError(where, "both `model` and `start` would take the student's place. Keep one of them.")
    if not (start := earlier.get((scale, entry.start.lower(), seed))):
        labels = dict.fromkeys(label for at, label, _ in earlier if at == scale)
        raise SpecError((*where, "start"), f"no row above it at {scale} has that label. {suggest(entry.start, labels)}")
    if len(start.lineage) >= MAX_ROUNDS:
        raise SpecError((*where, "start"), f"a chain may have {MAX_ROUNDS} rows. Export a model, and go on from that.")
    return start


def _entry_cells(spec: Spec, entry: MethodEntry, scales: list[str], earlier: _Cells, where: Location) -> Iterator[Cell]:
    stem, recipe = recipe_of(spec, entry, where)
    if entry.drop_leaks and not recipe.in_five_phases:
        raise SpecError((*where, "drop_leaks"), f"no writer of `{stem}`'s traces is shown the answer. Remove it.")
    phases = changed(changed(PHASES, spec.phases, ("phases",)), entry.phases, (*where, "phases"))
    shared: dict[str, Any] = {
        "recipe": recipe,
        "drop_leaks": recipe.in_five_phases and (spec.drop_leaks if entry.drop_leaks is None else entry.drop_leaks),
        "teacher": entry.teacher or spec.teacher,
        "phases": phases,
        "metrics": dict.fromkeys(spec.evaluate, spec.columns),
        "entry": entry,
    }
    own_prompts = entry.prompts.model_dump(exclude_unset=True) if entry.prompts else {}
    look: dict[str, Any] = {
        "group": entry.group,
        "hidden": entry.hidden,
        "sft": bool(recipe.traces),
        "grpo": recipe.grpo,
    }
    look["phases"] = {phase.number: phase.name for phase in phases} if phases != PHASES else None
    for values in product(*entry.sweep.values()):
        swept = dict(zip(entry.sweep, values, strict=True))
        shown = {_SHORT_NAMES.get(name, name): show_setting(value) for name, value in swept.items()}
        label = " ".join([stem, *map("=".join, shown.items())])
        sections = _sections(spec, entry, recipe, swept, where)
        for scale, seed in product(scales, spec.seeds):
            start = _start(entry, earlier, scale, seed, where)
            student = start.student if start else entry.model or spec.students[scale]
            inherited = {"student": start.prompts.student} if start else {}  # which its model was tuned on
            prompts = spec.prompts.model_copy(update=inherited | own_prompts)
            imported = imported_by(entry, recipe, student.model, where)
            row = ViewRow(scale=scale, method=label, stem=stem, swept=shown, **look)
            cell = Cell(scale, label, seed, student, start, imported, prompts=prompts, **shared, **sections, row=row)
            lacking = {"train": recipe.trains and not spec.train, "teacher": cell.uses_teacher and not cell.teacher}
            for needed, is_lacking in lacking.items():
                if is_lacking:
                    raise SpecError(where, f"`{stem}` needs a `{needed}`. Add one at the top of the spec.")
            _check_batches(cell, entry, where)
            yield cell


def expand(spec: Spec) -> list[Cell]:
    """The cells in the table's order: by scale, then method, then seed."""
    scales = spec.scales or list(spec.students)
    check_names(scales, spec.students, "scale", ("scales",))
    check_names(spec.seeds, None, "seed", ("seeds",))
    cells: _Cells = {}
    for index, entry in enumerate(spec.methods):
        where = ("methods", index)
        check_names(entry.scales or [], spec.students, "scale", (*where, "scales"))
        own = [scale for scale in scales if scale in (entry.scales or scales)]
        if entry.model and not entry.scales and len(own) > 1:
            raise SpecError(where, f"say which scale's rows it stands among, as in `scales: [{own[0]}]`.")
        if len(cells) + max(len(own), 1) * len(spec.seeds) * math.prod(map(len, entry.sweep.values())) > MAX_CELLS:
            raise SpecError(where, f"this makes more than {MAX_CELLS} cells. Split the spec, or sweep less.")
        for cell in _entry_cells(spec, entry, own, cells, where):
            if cells.setdefault((cell.scale, cell.label.lower(), cell.seed), cell) is not cell:
                raise SpecError(where, f"there is already a row named '{cell.label}'. Give this one a `label`.")
    if spec.methods and not cells:
        raise SpecError(("scales",), "no method runs at these scales. Check each method's own `scales`.")
    return sorted(cells.values(), key=lambda cell: scales.index(cell.scale))
