"""Reads a method's entry as a recipe: one of the paper's, with whatever the entry adds."""

from dataclasses import replace
from pathlib import Path

from mbt_runner.paper.released import TRAINED, released_traces
from mbt_runner.recipes import PRUNINGS, RECIPES, Recipe, name_of
from mbt_runner.spec.functions import split_function
from mbt_runner.spec.methods import MethodEntry
from mbt_runner.spec.models import TracesSpec
from mbt_runner.spec.problems import Location, SpecError
from mbt_runner.spec.schema import Spec


def _method(spec: Spec, entry: MethodEntry, where: Location) -> str:
    method = entry.method or "base"
    if not (entry.method or entry.source or entry.traces or entry.model or entry.start):
        raise SpecError(where, "say what this row is, with a `method`, a `source` of traces, or a `model`.")
    if method == "mbt":
        if not (formulation := entry.formulation or spec.formulation):
            raise SpecError(where, "`mbt` needs a `formulation`: s (synthesis) or r (rewriting).")
        return f"mbt-{formulation}"
    if entry.formulation and not method.startswith(f"mbt-{entry.formulation}"):
        raise SpecError((*where, "formulation"), f"it does not apply to `{method}`. Remove it, or use `method: mbt`.")
    return method


def _fault(recipe: Recipe, entry: MethodEntry) -> tuple[str, str] | None:
    """The field to blame, and why."""
    built_in = [change for change in recipe.changes if not split_function(change)]
    is_skipped = recipe.skips_rewrite(bool(entry.traces))
    faults = (
        (
            next((part for part in ("filter", "change", "final_filter") if getattr(entry, part)), ""),
            not recipe.traces and recipe.parts,
            "there are no traces to apply it to. Add a `source`.",
        ),
        ("traces", entry.traces and not recipe.traces, f"`{entry.method}` trains on no traces. Remove it."),
        ("traces", entry.traces and entry.source, "it takes the place of `source`. Keep one of them."),
        (
            "change",
            built_in not in ([], ["rewrite"], *([*first, last] for first in ([], ["rewrite"]) for last in PRUNINGS)),
            f"a recipe may rewrite once, and then prune once. With its method's, this one has {', '.join(built_in)}.",
        ),
        (
            "filter",
            recipe.traces == "synthesis" and recipe.keep != "all",
            "these traces are written towards the gold answer, so none is wrong. Remove it.",
        ),
        ("filter", {"exact_match", "wrong"} <= set(recipe.filters), "no trace is both `exact_match` and `wrong`."),
        (
            "traces",
            is_skipped and (recipe.filters or recipe.changes[0] != "rewrite"),
            "these are finished rewrites, with no drafts to filter. Use `final_filter`, or leave out `method`.",
        ),
        (
            "traces",
            entry.traces and entry.traces.keep == "all" and recipe.rewrite and not is_skipped,
            "the teacher rewrites one draft for each question. Remove `keep`.",
        ),
    )
    return next(((field, why) for field, applies, why in faults if applies), None)


def recipe_of(spec: Spec, entry: MethodEntry, where: Location) -> tuple[str, Recipe]:
    """With the row's label."""
    method = _method(spec, entry, where)
    usual = RECIPES[method]
    if "grpo" in entry.model_fields_set:
        usual = replace(usual, grpo=entry.grpo is not None)
    are_drafts = not entry.method or ("rewrite" in entry.change and usual.traces not in (None, "synthesis"))
    recipe = replace(
        usual,
        traces="file" if entry.traces and are_drafts else entry.source or usual.traces,
        filters=tuple(dict.fromkeys([*usual.filters, *entry.filter])),
        changes=(*usual.changes, *entry.change),
        final_filters=tuple(entry.final_filter),
    )
    if fault := _fault(recipe, entry):
        raise SpecError((*where, fault[0]), fault[1])
    if entry.label:
        return entry.label, recipe
    if entry.model and not entry.method and not recipe.trains:
        return "".join(filter(str.isprintable, Path(entry.model.model).name))[:80], recipe
    if entry.start or entry.model or (recipe != usual and recipe not in RECIPES.values()):
        raise SpecError(where, "the paper has no name for this row. Give it a `label`.")
    return name_of(recipe, method), recipe


def imported_by(entry: MethodEntry, recipe: Recipe, student: str, where: Location) -> TracesSpec | None:
    traces, where = entry.traces, (*where, "traces")
    if not (traces and traces.released):
        return traces
    if traces.model_fields_set - {"released", "revision", "keep"}:
        raise SpecError(where, "`released` says where the traces are. Give only `revision` or `keep` beside it.")
    if recipe.traces == "file":
        raise SpecError(where, "the authors released traces for their own methods. Name one, and add no `rewrite`.")
    if not (released := released_traces(recipe, student)):
        raise SpecError(where, f"the authors released these for {', '.join(TRAINED)} only. Set the entry's `scales`.")
    return released.model_copy(update={"revision": traces.revision, "keep": traces.keep})
