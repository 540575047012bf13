"""Reads a spec and checks all that can be checked offline. A fault is named by file, line and field."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from jinja2 import TemplateSyntaxError
from pydantic import ValidationError

from mbt_runner.recipes import RECIPES
from mbt_runner.report.metrics import METRICS
from mbt_runner.spec.cells import Cell, check_names, expand
from mbt_runner.spec.layers import FileLayer, SetLayer, file_layers, merge, read_text, set_layer
from mbt_runner.spec.problems import problems_in
from mbt_runner.spec.schema import Location, ModelSpec, Spec, SpecError
from mbt_stages import prompts
from mbt_stages.errors import UserError, suggest
from mbt_stages.questions import FORMATS


@dataclass(frozen=True)
class LoadedSpec:
    spec: Spec
    cells: list[Cell]
    templates: dict[str, str]
    """The text of every prompt, the spec's own or built in."""


def _check_datasets(spec: Spec) -> None:
    check_names(spec.evaluate, spec.datasets, "dataset", ("evaluate",))
    if spec.train and spec.train not in spec.datasets:
        raise SpecError(("train",), f"unknown dataset '{spec.train}'. {suggest(spec.train, spec.datasets)}")
    for name, dataset in spec.datasets.items():
        where = ("datasets", name)
        if bool(dataset.hub) == bool(dataset.path):
            raise SpecError(where, "give either `hub` or `path`.")
        if dataset.hub and not dataset.split:
            raise SpecError(where, "a hub dataset needs a `split`, such as train or validation.")
        if dataset.path and (dataset.config or dataset.split or dataset.revision):
            raise SpecError(where, "`config`, `split` and `revision` are for hub datasets. Remove them.")
        if dataset.path and name in (spec.train, *spec.evaluate):
            if not Path(dataset.path).is_file():
                raise SpecError(
                    (*where, "path"), f"there is no file {dataset.path}. Paths start from the spec's folder."
                )
            if Path(dataset.path).suffix.lower() not in FORMATS:
                raise SpecError((*where, "path"), f"this kind of file is not read. Save it as {', '.join(FORMATS)}.")


def _check_model(model: ModelSpec, where: Location) -> None:
    if (folder := Path(model.model)).is_absolute():
        if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
            raise SpecError(where, f"{folder} is not a model's folder, with a config.json and .safetensors weights.")
        if model.revision:
            raise SpecError((*where, "revision"), "a folder has no revision. Remove it.")
    elif not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model.model):
        raise SpecError(where, f"'{model.model}' is neither a folder nor a hub id such as Qwen/Qwen3-0.6B.")


def _check_table(spec: Spec, cells: list[Cell]) -> None:
    if spec.is_judged and not spec.judge:
        raise SpecError(("metrics",), "the LLM score needs a `judge`. Add one at the top of the spec.")
    with_base = {cell.scale for cell in cells if cell.recipe == RECIPES["base"]}
    if any(METRICS[name].against_base for name in spec.columns) and {cell.scale for cell in cells} - with_base:
        raise SpecError(("metrics",), "AES compares with `base`. Add that method at every scale.")


def _template(name: str, path: str | None) -> str:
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


def _check(spec: Spec, runnable: bool) -> LoadedSpec:
    for field in ("students", "evaluate", "methods") if runnable or spec.methods else ():
        if not getattr(spec, field):
            raise SpecError((field,), "there is nothing to run without it. Add at least one.")
    _check_datasets(spec)
    cells = expand(spec)
    _check_table(spec, cells)
    for scale in dict.fromkeys(cell.scale for cell in cells):
        _check_model(spec.students[scale], ("students", scale))
    for role in ("teacher", "judge"):
        if model := getattr(spec, role):
            _check_model(model, (role,))
    return LoadedSpec(spec, cells, {name: _template(name, path) for name, path in spec.prompts})


def _describe(problem: SpecError, layers: list[FileLayer | SetLayer]) -> str:
    # The layer that has most of the location set it. Of several, the last one won.
    _, source = max((layer.find(problem.location) for layer in reversed(layers)), key=lambda found: found[0])
    return f"{source}: {'.'.join(map(str, problem.location))}: {problem}"


def load_spec(path: Path, settings: Sequence[str] = (), *, runnable: bool = True) -> LoadedSpec:
    """A spec with no methods is only there to be extended. It passes where `runnable` is off."""
    files, sets = file_layers(path), [set_layer(setting) for setting in settings]
    default_name = re.sub(r"[^A-Za-z0-9._-]+", "-", path.stem).strip("._-")[:63] or "experiment"
    # A name is never inherited: two specs would take turns replacing one experiment.
    inherited = [{key: value for key, value in layer.data.items() if key != "name"} for layer in files[:-1]]
    data = reduce(merge, [*inherited, files[-1].data, *(layer.value for layer in sets)], {"name": default_name})
    try:
        return _check(Spec.model_validate(data), runnable)
    except ValidationError as invalid:
        problems = problems_in(invalid)
    except SpecError as problem:
        problems = [problem]
    raise UserError("\n".join(_describe(problem, [*files, *sets]) for problem in problems[:10]))
