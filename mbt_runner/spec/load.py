"""Reads a spec, and those that it includes. A fault is named by file, line and field."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mbt_runner.experiment import View
from mbt_runner.spec.cell import Cell
from mbt_runner.spec.cells import MAX_CELLS
from mbt_runner.spec.checks import Templates, checked_cells
from mbt_runner.spec.layers import FileLayer, SetLayer, file_layers, merge, set_layer
from mbt_runner.spec.problems import SpecError, problems_in
from mbt_runner.spec.schema import OwnMetric, Spec
from mbt_stages.errors import UserError

SMOKE_SUFFIX = ".smoke"
_MAX_INCLUDED = 100
# A name is never inherited: two specs would take turns replacing one experiment. Nor is the title of another's table.
_OWN = ("name", "title")
_OF_A_TABLE = {*_OWN, "scales", "methods", "formulation", "evaluate", "metrics", "across", "show_training"}


@dataclass(frozen=True)
class LoadedSpec:
    name: str
    parts: list[Spec]
    """The spec, or those that it includes."""
    views: list[View]
    cells: list[Cell]
    templates: Templates
    smoke: bool = False

    @property
    def spec(self) -> Spec:
        """For the models, data and settings, on which all parts agree."""
        return self.parts[0]

    @property
    def own_metrics(self) -> dict[str, OwnMetric]:
        return {name: metric for part in self.parts for name, metric in part.own_metrics.items()}


@contextmanager
def _blaming(layers: Sequence[FileLayer | SetLayer]) -> Iterator[None]:
    def describe(problem: SpecError) -> str:
        # The layer that has most of the location set it. Of several, the last one won.
        _, source = max((layer.find(problem.location) for layer in reversed(layers)), key=lambda found: found[0])
        return f"{source}: {'.'.join(map(str, problem.location))}: {problem}"

    try:
        yield
    except (ValidationError, SpecError) as error:
        problems = problems_in(error) if isinstance(error, ValidationError) else [error]
        raise UserError("\n".join(map(describe, problems[:10]))) from None


def _without(data: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key not in keys}


def _said(files: list[FileLayer]) -> list[dict[str, Any]]:
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", files[-1].path.stem).strip("._-")[:63] or "experiment"
    return [{"name": name}, *(_without(layer.data, *_OWN) for layer in files[:-1]), files[-1].data]


def _view(spec: Spec, cells: list[Cell]) -> View:
    """Each row is compared with the first base of its scale that decodes as it does, or else with the first."""
    shown = [cell for cell in cells if cell.seed == spec.seeds[0]]
    bases: dict[object, str] = {}
    for base in (cell for cell in reversed(shown) if cell.is_base):
        bases |= {base.scale: base.label, (base.scale, base.decoding): base.label}
    rows = [c.row.model_copy(update={"base": bases.get((c.scale, c.decoding), bases.get(c.scale))}) for c in shown]
    look = spec.model_dump(include={"name", "title", "across", "show_training"})
    look["own_metrics"] = {name: own.metric for name, own in spec.own_metrics.items()}
    return View(**look, datasets=spec.evaluate, metrics=spec.columns, rows=rows)


def _load_one(said: list[dict[str, Any]], runnable: bool) -> LoadedSpec:
    spec = Spec.model_validate(reduce(merge, said))
    if spec.include:
        raise SpecError(("include",), "an included spec cannot include others. List them in the outer one.")
    cells, templates = checked_cells(spec, runnable)
    return LoadedSpec(spec.name, [spec], [_view(spec, cells)], cells, templates)


def _join(name: str, parts: list[LoadedSpec]) -> LoadedSpec:
    """A row that stands in several tables is one cell, evaluated for all of them."""
    cells: dict[tuple[str, str, int], Cell] = {}
    for index, part in enumerate(parts):
        where, first = ("include", index), parts[0]
        if part.name.lower() in [other.name.lower() for other in parts[:index]]:
            raise SpecError(where, f"there is already a spec named '{part.name}'. Remove one, or rename it.")
        for field, value in part.spec:
            if field not in _OF_A_TABLE and value != getattr(first.spec, field):
                raise SpecError(where, f"its `{field}` is not that of {first.name}. Set it here, or apply them apart.")
        for metric, own in part.own_metrics.items():
            if any(other.own_metrics.get(metric, own).function != own.function for other in parts[:index]):
                raise SpecError(where, f"its metric `{metric}` is not that of an earlier spec. Give it a `name`.")
        for cell in part.cells:
            identity = (cell.scale, cell.label.lower(), cell.seed)
            if (known := cells.get(identity, cell)) != cell:
                raise SpecError(where, f"its row '{cell.label}' is not that of an earlier spec. Give it a `label`.")
            more = {data: [*known.metrics.get(data, ()), *names] for data, names in cell.metrics.items()}
            cells[identity] = replace(known, metrics=known.metrics | more)
        if len(cells) > MAX_CELLS:
            raise SpecError(where, f"this makes more than {MAX_CELLS} cells. Include fewer specs.")
    specs, views = [part.spec for part in parts], [view for part in parts for view in part.views]
    templates = {prompt: text for part in parts for prompt, text in part.templates.items()}
    return LoadedSpec(name, specs, views, list(cells.values()), templates)


def load_spec(path: Path, settings: Sequence[str] = (), *, runnable: bool = True) -> LoadedSpec:
    """A spec with no methods is only there to be extended. It passes where `runnable` is off."""
    files, sets = file_layers(path), [set_layer(setting) for setting in settings]
    said = [*_said(files), *(layer.value for layer in sets)]
    with _blaming([*files, *sets]):
        outer = Spec.model_validate({k: v for k, v in reduce(merge, said).items() if k in ("name", "include")})
        if outer.name.endswith(SMOKE_SUFFIX):
            raise SpecError(("name",), f"a name that ends in '{SMOKE_SUFFIX}' is for a smoke run. Choose another.")
        if not outer.include:
            return _load_one(said, runnable)
        if len(outer.include) > _MAX_INCLUDED:
            raise SpecError(("include",), f"a spec may include {_MAX_INCLUDED} others. Split it.")
        parts = []
        for index, included in enumerate(map(Path, outer.include)):
            if not included.is_file():
                raise SpecError(("include", index), f"there is no file {included}. Paths start from the spec's folder.")
            own = file_layers(included)
            with _blaming([*own, *files, *sets]):
                parts.append(_load_one([*_said(own), *(_without(data, *_OWN, "include") for data in said)], True))
        return _join(outer.name, parts)
