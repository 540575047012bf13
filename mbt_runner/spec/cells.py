"""Expands a spec's scales, methods, sweeps and seeds into cells."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from pydantic import ValidationError

from mbt_runner.experiment import ViewRow
from mbt_runner.paper.released import TRAINED, released_traces
from mbt_runner.recipes import RECIPES, Recipe, name_of
from mbt_runner.spec.models import TracesSpec
from mbt_runner.spec.problems import problems_in
from mbt_runner.spec.schema import LimoProOptions, Location, MethodEntry, Spec, SpecError, TokenSkipOptions
from mbt_stages.engines.interface import Decoding
from mbt_stages.errors import suggest
from mbt_stages.stages.grpo import GrpoOptions
from mbt_stages.stages.sft import SftOptions

MAX_CELLS = 10_000
_SHORT_NAMES = {
    "sft.learning_rate": "lr",
    "sft.batch_size": "batch",
    "tokenskip.ratio": "ratio",
    "limopro.drop": "drop",
}
_SECTIONS = ("decoding", "drafts", "tokenskip", "limopro", "sft", "grpo")


@dataclass(frozen=True)
class Cell:
    scale: str
    label: str
    seed: int
    recipe: Recipe
    imported: TracesSpec | None
    drop_leaks: bool
    decoding: Decoding
    drafts: Decoding
    tokenskip: TokenSkipOptions
    limopro: LimoProOptions
    sft: SftOptions
    grpo: GrpoOptions
    metrics: dict[str, list[str]] = field(compare=False)
    """By dataset."""
    row: ViewRow = field(compare=False)

    @property
    def name(self) -> str:
        return f"{self.scale}/{self.label}" + (f"/seed{self.seed}" if self.seed else "")

    @property
    def sections(self) -> list[str]:
        return _sections_used(self.recipe, bool(self.imported))

    @property
    def uses_teacher(self) -> bool:
        writes = self.recipe.rewrite or self.recipe.traces in ("teacher", "synthesis")
        return (writes and not self.imported) or self.recipe.prune == "limopro"


def _sections_used(recipe: Recipe, is_imported: bool) -> list[str]:
    drafts = recipe.traces in ("student", "distilled") and not is_imported
    used = {"decoding": True, "drafts": drafts, "sft": recipe.traces, "grpo": recipe.grpo, recipe.prune: True}
    return [section for section in _SECTIONS if used.get(section)]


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


def show_setting(value: Any) -> str:
    if isinstance(value, float) and 0 < value < 0.01:  # 1e-5 and 1e-4, as the paper writes them
        digits, exponent = f"{value:e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return str(value)


def _sections(spec: Spec, entry: MethodEntry, recipe: Recipe, swept: dict[str, Any], where: Location) -> dict[str, Any]:
    """Each section of settings: the spec's, then the entry's, then the sweep's."""
    sections = {}
    used = _sections_used(recipe, bool(entry.traces))
    names = [f"{section}.{name}" for section in used for name in type(getattr(spec, section)).model_fields]
    for name in swept:
        if name not in names:
            raise SpecError((*where, "sweep", name), f"this method has no such setting. {suggest(name, names)}")
    for section in _SECTIONS:
        shared, own = getattr(spec, section), getattr(entry, section)
        if own and section not in used:
            raise SpecError((*where, section), f"`{entry.method}` does not use it. Remove it.")
        if not own and not swept:
            sections[section] = shared
            continue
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


def _imported(entry: MethodEntry, recipe: Recipe, student: str, where: Location) -> TracesSpec | None:
    traces, where = entry.traces, (*where, "traces")
    if traces and not recipe.traces:
        raise SpecError(where, f"`{entry.method}` trains on no traces. Remove it.")
    if not (traces and traces.released):
        return traces
    if traces.model_fields_set - {"released", "revision", "keep"}:
        raise SpecError(where, "`released` says where the traces are. Give only `revision` or `keep` beside it.")
    if not (released := released_traces(recipe, student)):
        raise SpecError(where, f"the authors released these for {', '.join(TRAINED)} only. Set the entry's `scales`.")
    return released.model_copy(update={"revision": traces.revision, "keep": traces.keep})


def _entry_cells(spec: Spec, entry: MethodEntry, scales: list[str], where: Location) -> Iterator[Cell]:
    name, recipe = _recipe(spec, entry, where)
    if entry.drop_leaks and not recipe.in_five_phases:
        raise SpecError((*where, "drop_leaks"), f"no writer of `{name}`'s traces is shown the answer. Remove it.")
    drop_leaks = recipe.in_five_phases and (spec.drop_leaks if entry.drop_leaks is None else entry.drop_leaks)
    metrics = dict.fromkeys(spec.evaluate, spec.columns)
    look = {"group": entry.group, "hidden": entry.hidden, "sft": bool(recipe.traces), "grpo": recipe.grpo}
    for values in product(*entry.sweep.values()):
        swept = dict(zip(entry.sweep, values, strict=True))
        stem, shown = entry.label or name, {_SHORT_NAMES.get(k, k): show_setting(v) for k, v in swept.items()}
        label = " ".join([stem, *map("=".join, shown.items())])
        sections = _sections(spec, entry, recipe, swept, where)
        for scale, seed in product(scales, spec.seeds):
            imported = _imported(entry, recipe, spec.students[scale].model, where)
            row = ViewRow(scale=scale, method=label, stem=stem, swept=shown, **look)
            cell = Cell(scale, label, seed, recipe, imported, drop_leaks, **sections, metrics=metrics, row=row)
            for needed, is_needed in (("train", recipe.trains), ("teacher", cell.uses_teacher)):
                if is_needed and not getattr(spec, needed):
                    raise SpecError(where, f"`{name}` needs a `{needed}`. Add one at the top of the spec.")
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
