"""Checks that each model of a spec can play its part."""

import re
from pathlib import Path

from mbt_runner.spec.cell import Cell
from mbt_runner.spec.models import STUDENT, ModelSpec, TeacherSpec
from mbt_runner.spec.problems import Location, SpecError
from mbt_runner.spec.schema import Spec
from mbt_stages.model import REPO_PATTERN

_OF_ENDPOINTS = {"api_key_env", "concurrency", "request"}
_OF_WEIGHTS = {"dtype", "quantization", "trust_remote_code", "engine", "engine_options", "gpus", "replicas"}
_OF_SELF_TEACHING = {"model", "max_tokens", "reasoning_effort", "temperature", "top_p", "top_k"}
_OURS = {"model", "messages", "n", "max_tokens", "max_completion_tokens"}


def _check_model(model: ModelSpec, where: Location) -> None:
    given = {name for name in model.model_fields_set if getattr(model, name) is not None}
    if isinstance(model, TeacherSpec) and model.is_student:
        idle, why = given - _OF_SELF_TEACHING, "this teacher is loaded as the student is. Set it there."
    elif model.endpoint:
        idle, why = given & _OF_WEIGHTS, "the server at the `endpoint` decides that. Remove it."
        if model.endpoint.rstrip("/").endswith("/completions"):
            raise SpecError((*where, "endpoint"), "give the base URL, without /chat/completions.")
        if taken := sorted(model.request.keys() & _OURS):
            raise SpecError((*where, "request", taken[0]), "this field is not set here. Remove it.")
    else:
        idle, why = given & _OF_ENDPOINTS, "it is for a model at an `endpoint`. Add one, or remove this."
        _check_weights(model, where)
    if idle:
        raise SpecError((*where, min(idle)), why)


def _check_weights(model: ModelSpec, where: Location) -> None:
    if (folder := Path(model.model)).is_absolute():
        if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
            raise SpecError(where, f"{folder} is not a model's folder, with a config.json and .safetensors weights.")
        if model.revision:
            raise SpecError((*where, "revision"), "a folder has no revision. Remove it.")
    elif model.model.lower() == STUDENT:
        raise SpecError(where, "only a teacher can be `student`, in lower case. Name a model.")
    elif not re.match(REPO_PATTERN, model.model):
        raise SpecError(where, f"'{model.model}' is neither a folder nor a hub id such as Qwen/Qwen3-0.6B.")


def check_models(spec: Spec, cells: list[Cell]) -> None:
    for scale in dict.fromkeys(cell.scale for cell in cells):
        _check_model(spec.students[scale], ("students", scale))
    for role in ("teacher", "judge"):
        if model := getattr(spec, role):
            _check_model(model, (role,))
    places = {id(entry): ("methods", index) for index, entry in enumerate(spec.methods)}
    for cell in {(id(cell.entry), cell.scale, cell.label): cell for cell in cells}.values():
        where = places[id(cell.entry)]
        for role in ("model", "teacher"):
            if model := getattr(cell.entry, role):
                _check_model(model, (*where, role))
        if cell.entry.teacher and not cell.uses_teacher:
            raise SpecError((*where, "teacher"), "this row's traces need no teacher. Remove it.")
        if cell.student.endpoint and cell.recipe.trains:
            raise SpecError(where, f"{cell.student.model} is at an endpoint, so it cannot be tuned. Set `scales`.")
        if section := cell.recipe.prune:
            _check_model(pruner := getattr(cell, section).model, (section, "model"))
            if pruner.endpoint:
                raise SpecError((section, "model"), "pruning needs the model's weights, not an `endpoint`.")
