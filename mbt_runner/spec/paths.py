"""Makes a spec's paths absolute, while it is still known which file named them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mbt_runner.spec.functions import split_function
from mbt_runner.spec.models import STUDENT, traces_from

_FILES = ("datasets/*/path", "methods/*/traces/path", "prompts/*", "methods/*/prompts/*", "include/*")
_MODELS = ("students/*", "judge", "methods/*/model", "teacher", "tokenskip/model", "limopro/model")
_SWEPT_MODELS = ("methods/*/sweep/tokenskip.model/*", "methods/*/sweep/limopro.model/*")
_FUNCTIONS = ("metrics/*", "metrics/*/function", "grpo/reward", "methods/*/sweep/grpo.reward/*")
_OF_RECIPES = [f"methods/*/{part}{item}" for part in ("filter", "change", "final_filter") for item in ("", "/*")]


def _walk(data: Any, pattern: list[str]) -> Iterator[tuple[Any, Any]]:
    keys = range(len(data)) if isinstance(data, list) else list(data) if isinstance(data, dict) else ()
    for key in (key for key in keys if pattern[0] in ("*", key)):
        if pattern[1:]:
            yield from _walk(data[key], pattern[1:])
        elif isinstance(data[key], str):
            yield data, key


def _slots(data: dict[str, Any], *patterns: str) -> list[tuple[Any, Any]]:
    """The containers and keys at which text stands, along paths in which `*` is any key or item."""
    return [slot for pattern in patterns for slot in _walk(data, pattern.split("/"))]


def beside(folder: Path, text: str) -> Path:
    """A name that no file can have is mended, so that it is reported as missing like any other."""
    possible = re.sub(r"([^/]{250})[^/]+", r"\1...", text.replace("\0", "?"))
    return folder / os.path.expanduser(possible)  # noqa: PTH111 (Path's raises on an unknown user)


def anchor_paths(data: dict[str, Any], folder: Path) -> None:
    def absolute(text: str) -> Path:
        return beside(folder, text).resolve()

    for holder, key in _slots(data, "methods/*/traces"):
        holder[key] = traces_from(holder[key])
    for holder, key in _slots(data, *_FILES):
        holder[key] = str(absolute(holder[key]))
    for holder, key in _slots(data, *_FUNCTIONS, *_OF_RECIPES, "methods/*/grpo/reward"):
        if parts := split_function(holder[key]):
            holder[key] = f"{absolute(parts[0])}:{parts[1]}"
    models = [*_MODELS, *(f"methods/*/{role}" for role in _MODELS[3:]), *_SWEPT_MODELS]
    for holder, key in _slots(data, *models, *(f"{role}/model" for role in models)):
        name = holder[key]
        is_folder = name.startswith((".", "/", "~")) or (name not in ("", STUDENT) and absolute(name).is_dir())
        if is_folder and not (key == "model" and "endpoint" in holder):
            holder[key] = str(absolute(name))
