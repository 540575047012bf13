"""Expands a spec's scales, methods, sweeps and seeds into cells."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from pydantic import ValidationError

from mbt_runner.recipes import RECIPES, Recipe, name_of
from mbt_runner.spec.problems import problems_in
from mbt_runner.spec.schema import Location, MethodEntry, Spec, SpecError
from mbt_stages.engines.interface import Decoding
from mbt_stages.errors import UserError, suggest
from mbt_stages.stages.grpo import GrpoOptions
from mbt_stages.stages.sft import SftOptions

MAX_CELLS = 10_000
_SHORT_NAMES = {"sft.learning_rate": "lr", "sft.batch_size": "batch"}


@dataclass(frozen=True)
class Cell:
    scale: str
    label: str
    seed: int
    recipe: Recipe
    decoding: Decoding
    drafts: Decoding
    sft: SftOptions
    grpo: GrpoOptions


def sections_used(recipe: Recipe) -> list[str]:
    used = {"decoding": True, "drafts": recipe.traces == "student", "sft": recipe.traces, "grpo": recipe.grpo}
    return [section for section, is_used in used.items() if is_used]


def check_names(names: list[Any], valid: Collection[str] | None, kind: str, where: Location) -> None:
    """Each must be listed once, and be one of `valid` if that is given."""
    seen = set()
    for index, name in enumerate(names):
        if valid is not None and name not in valid:
            raise SpecError((*where, index), f"unknown {kind} '{name}'. {suggest(name, valid)}")
        if name in seen:
            raise SpecError((*where, index), f"the {kind} '{name}' is listed twice. Remove one.")
        seen.add(name)


def _recipe(spec: Spec, entry: MethodEntry, where: Location) -> tuple[str, Recipe]:
    method = entry.method
    if method == "mbt":
        if not (formulation := entry.formulation or spec.formulation):
            raise SpecError(where, "`mbt` needs a `formulation`: s (synthesis) or r (rewriting).")
        method = f"mbt-{formulation}"
    elif entry.formulation and not method.startswith(f"mbt-{entry.formulation}"):
        raise SpecError((*where, "formulation"), f"it does not apply to `{method}`. Remove it, or use `method: mbt`.")
    recipe = RECIPES[method]
    if "grpo" in entry.model_fields_set:
        recipe = replace(recipe, grpo=entry.grpo is not None)
    return name_of(recipe, method), recipe


def _show(value: Any) -> str:
    if isinstance(value, float) and 0 < value < 0.01:  # 1e-5 and 1e-4, as the paper writes them
        digits, exponent = f"{value:e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return str(value)


def _sections(spec: Spec, entry: MethodEntry, recipe: Recipe, swept: dict[str, Any], where: Location) -> dict[str, Any]:
    """Each section of settings: the spec's, then the entry's, then the sweep's."""
    sections = {}
    used = sections_used(recipe)
    names = [f"{section}.{name}" for section in used for name in type(getattr(spec, section)).model_fields]
    for name in swept:
        if name not in names:
            raise SpecError((*where, "sweep", name), f"this method has no such setting. {suggest(name, names)}")
    for section in ("decoding", "drafts", "sft", "grpo"):
        shared, own = getattr(spec, section), getattr(entry, section)
        if own and section not in used:
            raise SpecError((*where, section), f"`{entry.method}` does not use it. Remove it.")
        values = shared.model_dump() | (own.model_dump(exclude_unset=True) if own else {})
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


def _entry_cells(spec: Spec, entry: MethodEntry, scales: list[str], where: Location) -> Iterator[Cell]:
    name, recipe = _recipe(spec, entry, where)
    for needed, is_needed in (("train", recipe.trains), ("teacher", recipe.uses_teacher)):
        if is_needed and not getattr(spec, needed):
            raise SpecError(where, f"`{name}` needs a `{needed}`. Add one at the top of the spec.")
    for values in product(*entry.sweep.values()):
        swept = dict(zip(entry.sweep, values, strict=True))
        label = " ".join([entry.label or name, *(f"{_SHORT_NAMES.get(k, k)}={_show(v)}" for k, v in swept.items())])
        sections = _sections(spec, entry, recipe, swept, where)
        for scale, seed in product(scales, spec.seeds):
            cell = Cell(scale, label, seed, recipe, **sections)
            _check_batches(cell, entry, where)
            yield cell


def expand(spec: Spec) -> list[Cell]:
    """The cells in the table's order: by scale, then method, then seed."""
    scales = spec.scales or list(spec.students)
    check_names(scales, spec.students, "scale", ("scales",))
    check_names(spec.seeds, None, "seed", ("seeds",))
    cells: dict[tuple[str, str, int], Cell] = {}
    for index, entry in enumerate(spec.methods):
        where = ("methods", index)
        check_names(entry.scales or [], spec.students, "scale", (*where, "scales"))
        own = [scale for scale in scales if scale in (entry.scales or scales)]
        if len(cells) + max(len(own), 1) * len(spec.seeds) * math.prod(map(len, entry.sweep.values())) > MAX_CELLS:
            raise SpecError(where, f"this makes more than {MAX_CELLS} cells. Split the spec, or sweep less.")
        for cell in _entry_cells(spec, entry, own, where):
            if cells.setdefault((cell.scale, cell.label.lower(), cell.seed), cell) is not cell:
                raise SpecError(where, f"there is already a row named '{cell.label}'. Give this one a `label`.")
    if spec.methods and not cells:
        raise SpecError(("scales",), "no method runs at these scales. Check each method's own `scales`.")
    return sorted(cells.values(), key=lambda cell: scales.index(cell.scale))


def narrow(rows: list[tuple[str, str]], only: list[str], skip: list[str]) -> set[tuple[str, str]]:
    """The (scale, label) rows that `--only` and `--skip` leave. `--only 4b --only rs` is one row."""
    scales, labels = [scale for scale, _ in rows], [label.lower() for _, label in rows]
    for name in (*only, *skip):
        if name.lower() not in (*scales, *labels):
            raise UserError(
                f"'{name}' is no scale or method of this spec. {suggest(name, dict.fromkeys(scales + labels))}"
            )
    wanted, unwanted = {name.lower() for name in only}, {name.lower() for name in skip}
    kept_scales, kept_labels = ((wanted & set(names) or set(names)) - unwanted for names in (scales, labels))
    kept = {(scale, label) for scale, label in rows if scale in kept_scales and label.lower() in kept_labels}
    if rows and not kept:
        raise UserError("--only and --skip leave no cell. Name fewer.")
    return kept
