"""The layers of a spec: its file, those it extends, and `--set`. Each can say where a value came from."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import YAMLError

from mbt_runner.spec.schema import Location, traces_from
from mbt_stages.errors import UserError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 256 * 1024, 50_000, 16
_HUB_ONLY = ("hub", "config", "split", "revision", "released")


def _yaml() -> YAML:
    return YAML(typ="safe", pure=True)  # the C loader reads YAML 1.1


@lru_cache(64)  # every spec that another includes may extend the same file
def _load(text: str) -> Any:
    return _yaml().load(text)


def _parse(text: str, source: str) -> Any:
    values = count(1)

    def plain(value: Any, depth: int) -> Any:
        """A copy with text keys, in which aliases no longer share anything."""
        if next(values) > MAX_VALUES or depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {str(key): plain(item, depth + 1) for key, item in value.items()}
        return [plain(item, depth + 1) for item in value] if isinstance(value, list) else value

    try:
        return plain(_load(text), 0)
    except RecursionError as error:
        raise UserError(f"{source}: a spec may hold {MAX_VALUES} values, nested {MAX_DEPTH} deep. Split it.") from error
    except (YAMLError, ValueError, TypeError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        where = f"{source}:{mark.line + 1}" if mark else source
        if isinstance(error, DuplicateKeyError):
            raise UserError(f"{where}: {problem.partition(' with value')[0]}. Keep one of them.") from error
        hint = "Check the indentation, brackets and quotes."
        if "\\t" in problem or "\N{NO-BREAK SPACE}" in text:
            hint = "Use plain spaces, not tabs or no-break spaces."
        raise UserError(f"{where}: not valid YAML: {problem}. {hint}") from error


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(
                f"{path} is larger than {MAX_BYTES // 1024} KiB, so it is no spec or prompt. Check the path."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


@dataclass(frozen=True)
class FileLayer:
    path: Path
    text: str
    data: dict[str, Any]

    def find(self, location: Location) -> tuple[int, str]:
        """How much of a location this layer has, and where."""
        node, line, depth = _yaml().compose(self.text), 0, 0
        for part in location:
            children: dict[str, tuple[Any, Any]] = {}
            if isinstance(node, MappingNode):
                children = {str(key.value).lower(): (key, value) for key, value in node.value}
            elif isinstance(node, SequenceNode):
                children = {str(index): (item, item) for index, item in enumerate(node.value)}
            if str(part).lower() not in children:
                break
            marked, node = children[str(part).lower()]
            line, depth = marked.start_mark.line, depth + 1
        return depth, f"{self.path}:{line + 1}"


@dataclass(frozen=True)
class SetLayer:
    text: str
    location: tuple[str, ...]
    value: Any

    def find(self, location: Location) -> tuple[int, str]:
        inside = tuple(str(part) for part in location[: len(self.location)]) == self.location[: len(location)]
        return len(location) if inside else -1, f"--set {self.text}"


def _slots(data: Any, *pattern: str) -> Iterator[tuple[dict[str, Any], str]]:
    """The mappings and keys at which text stands, along a path in which `*` is any key."""
    if isinstance(data, list) and pattern[0] == "*" and len(pattern) > 1:
        for item in data:
            yield from _slots(item, *pattern[1:])
    elif isinstance(data, dict):
        for key in [key for key in data if pattern[0] in ("*", key)]:
            if len(pattern) > 1:
                yield from _slots(data[key], *pattern[1:])
            elif isinstance(data[key], str):
                yield data, key


def _beside(folder: Path, text: str) -> Path:
    """A name that no file can have is mended, so that it is reported as missing like any other."""
    possible = re.sub(r"([^/]{250})[^/]+", r"\1...", text.replace("\0", "?"))
    return folder / os.path.expanduser(possible)  # noqa: PTH111 (Path's raises on an unknown user)


def _anchor_paths(data: dict[str, Any], folder: Path) -> None:
    """Makes paths absolute while it is still known which file named them."""

    def absolute(text: str) -> Path:
        return _beside(folder, text).resolve()

    for mapping, key in _slots(data, "methods", "*", "traces"):
        mapping[key] = traces_from(mapping[key])
    for place in (("datasets", "*", "path"), ("methods", "*", "traces", "path"), ("prompts", "*")):
        for mapping, key in _slots(data, *place):
            mapping[key] = str(absolute(mapping[key]))
    if isinstance(included := data.get("include"), list):
        data["include"] = [str(absolute(item)) if isinstance(item, str) else item for item in included]
    pruners = [(*under, name, "model") for under in ((), ("methods", "*")) for name in ("tokenskip", "limopro")]
    for role in (("students", "*"), ("teacher",), ("judge",), *pruners):
        for mapping, key in (*_slots(data, *role), *_slots(data, *role, "model")):
            if mapping[key].startswith((".", "/", "~")) or (mapping[key] and absolute(mapping[key]).is_dir()):
                mapping[key] = str(absolute(mapping[key]))


def file_layers(path: Path) -> list[FileLayer]:
    """A spec's file and all that it extends, the most basic first."""
    layers: list[FileLayer] = []
    while True:
        text = read_text(path)
        data = _parse(text, str(path))
        if not isinstance(data, dict):
            raise UserError(f"{path}:1: a spec is a mapping of keys such as `students`, `datasets` and `methods`.")
        layers.insert(0, FileLayer(path, text, data))
        if isinstance(students := data.get("students"), dict):
            data["students"] = {scale.lower(): model for scale, model in students.items()}
            if len(data["students"]) < len(students):
                raise UserError(f"{layers[0].find(('students',))[1]}: two scales differ only in case. Rename one.")
        _anchor_paths(data, path.parent)
        if (parent := data.pop("extends", None)) is None:
            return layers
        path = _beside(path.parent, str(parent))
        circular = any(path.resolve() == layer.path.resolve() for layer in layers)
        if circular or not path.is_file():
            fault = "extends itself, through this file" if circular else "does not exist. Paths start from this file"
            raise UserError(f"{layers[0].find(('extends',))[1]}: extends: {path} {fault}.")


def set_layer(text: str) -> SetLayer:
    name, equals, value = text.partition("=")
    parts = re.split(r"(?<!\d)\.|\.(?!\d)", name.strip())  # a dot between digits, as in 0.6b, divides nothing
    if not equals or not all(parts) or parts[0] == "extends":
        raise UserError(
            f"--set {text}: write it as key=value, such as sft.learning_rate=1e-5. `extends` cannot be set."
        )
    if parts[0] == "students" and len(parts) > 1:
        parts[1] = parts[1].lower()
    if "sweep" in parts[:-1]:  # its keys are dotted themselves
        start = parts.index("sweep") + 1
        parts[start:] = [".".join(parts[start:])]
    nested = _parse(value, f"--set {text}")
    for part in reversed(parts):
        nested = {part: nested}
    _anchor_paths(nested, Path.cwd())
    return SetLayer(text, tuple(parts), nested)


def merge(base: Any, over: Any, location: Location = ()) -> Any:
    """Merges mappings and replaces all else. A mapping of indices changes those items of a list."""
    if not isinstance(over, dict):
        return over
    if isinstance(base, list) and over and all(key.isdecimal() and int(key) < len(base) for key in over):
        return [merge(item, over[str(i)], (*location, i)) if str(i) in over else item for i, item in enumerate(base)]
    if isinstance(base, str) and location[0] in ("students", "teacher", "judge", "methods") and len(location) <= 2:
        base = {"method" if location[0] == "methods" else "model": base}
    if isinstance(base, str) and location[-2:] in (("tokenskip", "model"), ("limopro", "model")):
        base = {"model": base}
    if not isinstance(base, dict):
        return over
    if location[:-1] == ("datasets",) or location[-1:] == ("traces",):  # a new kind of source takes the old one's place
        replaced = _HUB_ONLY if "path" in over else ("path", "released") if "hub" in over else ()
        base = {key: value for key, value in base.items() if key not in replaced}
    return base | {key: merge(base.get(key), value, (*location, key)) for key, value in over.items()}
