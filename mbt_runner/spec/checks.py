"""What can be checked offline, beyond a spec's schema: that its files exist, and that its parts fit together."""

import re
from pathlib import Path

from jinja2 import TemplateSyntaxError

from mbt_runner.recipes import RECIPES
from mbt_runner.report.metrics import METRICS
from mbt_runner.spec.cells import Cell, check_names, expand
from mbt_runner.spec.layers import read_text
from mbt_runner.spec.models import ModelSpec, SourceSpec
from mbt_runner.spec.schema import Location, Spec, SpecError
from mbt_stages import prompts
from mbt_stages.data_files import FORMATS
from mbt_stages.errors import UserError, suggest


def _check_source(source: SourceSpec, where: Location, is_used: bool) -> None:
    if bool(source.hub) == bool(source.path):
        raise SpecError(where, "give either `hub` or `path`.")
    if source.hub and not source.split:
        raise SpecError(where, "a hub dataset needs a `split`, such as train or validation.")
    if source.path and (source.config or source.split or source.revision):
        raise SpecError(where, "`config`, `split` and `revision` are for hub datasets. Remove them.")
    if source.path and is_used:
        if not Path(source.path).is_file():
            raise SpecError((*where, "path"), f"there is no file {source.path}. Paths start from the spec's folder.")
        if Path(source.path).suffix.lower() not in FORMATS:
            raise SpecError((*where, "path"), f"this kind of file is not read. Save it as {', '.join(FORMATS)}.")


def _check_data(spec: Spec) -> None:
    check_names(spec.evaluate, spec.datasets, "dataset", ("evaluate",))
    if spec.train and spec.train not in spec.datasets:
        raise SpecError(("train",), f"unknown dataset '{spec.train}'. {suggest(spec.train, spec.datasets)}")
    for name, dataset in spec.datasets.items():
        _check_source(dataset, ("datasets", name), is_used=name in (spec.train, *spec.evaluate))
    for index, entry in enumerate(spec.methods):
        if entry.traces and not entry.traces.released:
            _check_source(entry.traces, ("methods", index, "traces"), is_used=True)


def _check_model(model: ModelSpec, where: Location) -> None:
    if (folder := Path(model.model)).is_absolute():
        if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
            raise SpecError(where, f"{folder} is not a model's folder, with a config.json and .safetensors weights.")
        if model.revision:
            raise SpecError((*where, "revision"), "a folder has no revision. Remove it.")
    elif not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model.model):
        raise SpecError(where, f"'{model.model}' is neither a folder nor a hub id such as Qwen/Qwen3-0.6B.")


def _check_models(spec: Spec, cells: list[Cell]) -> None:
    for scale in dict.fromkeys(cell.scale for cell in cells):
        _check_model(spec.students[scale], ("students", scale))
    for role in ("teacher", "judge"):
        if model := getattr(spec, role):
            _check_model(model, (role,))
    for section, model in {(s, getattr(cell, s).model) for cell in cells if (s := cell.recipe.prune)}:
        _check_model(model, (section, "model"))


def _check_table(spec: Spec, cells: list[Cell]) -> None:
    without_base = {cell.scale for cell in cells} - {cell.scale for cell in cells if cell.recipe == RECIPES["base"]}
    for name in spec.columns:
        if (rubric := METRICS[name].rubric) and not getattr(spec, role := spec.role_for(rubric)):
            other = ", or set `inclusion_judge`" * (rubric == "inclusion")
            raise SpecError(("metrics",), f"`{name}` needs a `{role}`. Add one at the top of the spec{other}.")
        if METRICS[name].against_base and without_base:
            raise SpecError(("metrics",), f"`{name}` compares with `base`. Add that method at every scale.")
    if cells and all(cell.row.hidden for cell in cells):
        raise SpecError(("methods",), "every row is `hidden`. Show at least one.")


def template(name: str, path: str | None) -> str:
    if path is None:
        return prompts.built_in(name)
    try:
        text = read_text(Path(path))
        unknown = sorted(prompts.variables_of(text) - prompts.VARIABLES[name])
    except UserError as error:
        raise SpecError(("prompts", name), str(error)) from error
    except TemplateSyntaxError as error:
        raise SpecError(("prompts", name), f"{path}:{error.lineno}: {error.message}") from error
    if prompts.needs_other_files(text):
        raise SpecError(("prompts", name), f"{path} includes another template. Copy that one's text into it.")
    if unknown:
        hint = suggest(unknown[0], sorted(prompts.VARIABLES[name]))
        raise SpecError(("prompts", name), f"{path} uses `{unknown[0]}`, which this prompt is not given. {hint}")
    return text


def checked_cells(spec: Spec, runnable: bool) -> list[Cell]:
    for field in ("students", "evaluate", "methods") if runnable or spec.methods else ():
        if not getattr(spec, field):
            raise SpecError((field,), "there is nothing to run without it. Add at least one.")
    _check_data(spec)
    cells = expand(spec)
    _check_table(spec, cells)
    _check_models(spec, cells)
    return cells
