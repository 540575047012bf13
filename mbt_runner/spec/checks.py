"""What can be checked offline, beyond a spec's schema: that its files exist, and that its parts fit together."""

from collections.abc import Iterator
from pathlib import Path

from mbt_runner.report.metrics import METRICS
from mbt_runner.spec.cell import Cell
from mbt_runner.spec.cells import check_names, expand
from mbt_runner.spec.functions import check_function, split_function
from mbt_runner.spec.model_checks import check_models
from mbt_runner.spec.models import SourceSpec
from mbt_runner.spec.phases import changed
from mbt_runner.spec.problems import Location, SpecError
from mbt_runner.spec.schema import OwnMetric, Spec
from mbt_runner.spec.sections import JUDGING
from mbt_runner.spec.templates import template
from mbt_stages.data.records import UNREAD, format_of
from mbt_stages.errors import UserError, suggest
from mbt_stages.phases import PHASE_COLUMNS, PHASES
from mbt_stages.prompts import uses_phases

Templates = dict[tuple[str, str | None], str]
"""The text of each prompt, by its name and its file. A built-in one has no file."""


def _check_source(source: SourceSpec, where: Location, is_used: bool) -> None:
    if bool(source.hub) == bool(source.path):
        raise SpecError(where, "give either `hub` or `path`.")
    if source.hub and bool(source.file) == bool(source.split or (source.file and source.config)):
        raise SpecError(where, "a hub dataset needs a `split`, such as train or validation, or else one `file`.")
    if source.path and (source.config or source.split or source.revision or source.file):
        raise SpecError(where, "`config`, `split`, `file` and `revision` are for hub datasets. Remove them.")
    if source.path and is_used and not Path(source.path).is_file():
        raise SpecError((*where, "path"), f"there is no file {source.path}. Paths start from the spec's folder.")
    if is_used and (file := source.path or source.file) and not format_of(file):
        raise SpecError((*where, "path" if source.path else "file"), UNREAD)


def _check_data(spec: Spec) -> None:
    check_names(spec.evaluate, spec.datasets, "dataset", ("evaluate",))
    if spec.train and spec.train not in spec.datasets:
        raise SpecError(("train",), f"unknown dataset '{spec.train}'. {suggest(spec.train, spec.datasets)}")
    for name, dataset in spec.datasets.items():
        _check_source(dataset, ("datasets", name), is_used=name in (spec.train, *spec.evaluate))
    for index, entry in enumerate(spec.methods):
        if entry.traces and not entry.traces.released:
            _check_source(entry.traces, ("methods", index, "traces"), is_used=True)


def _check_table(spec: Spec, cells: list[Cell]) -> None:
    without_base = {cell.scale for cell in cells} - {cell.scale for cell in cells if cell.is_base}
    numbers = {f"phase{phase.number}" for cell in cells for phase in cell.phases}
    own = [metric.column.lower() for metric in spec.metrics or () if isinstance(metric, OwnMetric)]
    if taken := [name for name in own if name in METRICS or own.count(name) > 1]:
        raise SpecError(("metrics",), f"another metric is named `{taken[0]}`. Write {{function: ..., name: ...}}.")
    for name in filter(METRICS.__contains__, spec.columns):
        if (rubric := METRICS[name].rubric) and not (model := getattr(spec, role := spec.role_for(rubric))):
            other = ", or set `inclusion_judge`" * (rubric == "inclusion")
            raise SpecError(("metrics",), f"`{name}` needs a `{role}`. Add one at the top of the spec{other}.")
        if rubric and role == "teacher" and model.is_student:
            raise SpecError(("metrics",), f"each student would judge its own `{name}`. Set `inclusion_judge: judge`.")
        if METRICS[name].against_base and without_base:
            raise SpecError(("metrics",), f"`{name}` compares with `base`. Add that method at every scale.")
        if cells and name in PHASE_COLUMNS and name not in numbers:
            raise SpecError(("metrics",), f"no row has the phase that `{name}` counts. Remove it.")
    if cells and all(cell.row.hidden for cell in cells):
        raise SpecError(("methods",), "every row is `hidden`. Show at least one.")


def _functions(spec: Spec) -> Iterator[tuple[Location, str]]:
    yield ("grpo", "reward"), spec.grpo.reward
    yield from ((("metrics",), metric.function) for metric in spec.own_metrics.values())
    for index, entry in enumerate(spec.methods):
        for part in ("filter", "change", "final_filter"):
            yield from ((("methods", index, part), name) for name in getattr(entry, part))
        yield from ((("methods", index, "sweep"), name) for name in entry.sweep.get("grpo.reward", ()))
        if entry.grpo:
            yield ("methods", index, "grpo", "reward"), entry.grpo.reward


def _templates(spec: Spec, cells: list[Cell]) -> Templates:
    """A change that would reach no model is refused: its row would look like a result of that change."""
    found = {(name, path): template(name, path, ("prompts", name)) for name, path in spec.prompts}
    by_entry = {id(cell.entry): cell for cell in cells}
    is_rated = any(METRICS[name].rubric == "mqi" for name in spec.columns if name in METRICS)
    where: Location
    for index, entry in enumerate(spec.methods):
        if not (cell := by_entry.get(id(entry))):
            continue
        for name in entry.prompts.model_fields_set if entry.prompts else ():
            where, path = ("methods", index, "prompts", name), getattr(cell.prompts, name)
            if name not in cell.prompts_used:
                why = "all rows are judged alike. Set it at the top" if name in JUDGING else "it is not sent. Remove it"
                raise SpecError(where, f"for this row, {why}.")
            found[name, path] = template(name, path, where)
        shown = any(uses_phases(found[name, getattr(cell.prompts, name)]) for name in cell.prompts_used)
        if not shown and ((cell.follows_phases and cell.phases != PHASES) or (entry.phases and not is_rated)):
            where = ("methods", index, "phases") if entry.phases else ("phases",)
            raise SpecError(where, f"none of the prompts of `{cell.label}` shows `phases`. Add it to one.")
    return found


def checked_cells(spec: Spec, runnable: bool) -> tuple[list[Cell], Templates]:
    for field in ("students", "evaluate", "methods") if runnable or spec.methods else ():
        if not getattr(spec, field):
            raise SpecError((field,), "there is nothing to run without it. Add at least one.")
    _check_data(spec)
    changed(PHASES, spec.phases, ("phases",))
    cells = expand(spec)
    _check_table(spec, cells)
    check_models(spec, cells)
    for name, where in {name: where for where, name in _functions(spec) if split_function(name)}.items():
        try:
            check_function(name)
        except UserError as error:
            raise SpecError(where, str(error)) from error
    return cells, _templates(spec, cells)
