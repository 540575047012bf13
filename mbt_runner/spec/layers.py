"""The layers of a spec: its file, those it extends, and `--set`. Each can say where a value came from."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import YAMLError

from mbt_runner.spec.models import STUDENT
from mbt_runner.spec.paths import anchor_paths, beside
from mbt_runner.spec.problems import Location
from mbt_stages.errors import UserError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 256 * 1024, 50_000, 16
_HUB_ONLY = ("hub", "config", "split", "file", "revision", "released")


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
        anchor_paths(data, path.parent)
        if (parent := data.pop("extends", None)) is None:
            return layers
        path = beside(path.parent, str(parent))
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
    anchor_paths(nested, Path.cwd())
    return SetLayer(text, tuple(parts), nested)


def _spelled_out(text: str, location: Location) -> Any:
    """The mapping that text is short for."""
    inner = location[2:] if location[0] == "methods" else location
    if not inner:
        return {"method": text}
    if inner[:-1] == ("phases",):
        return {"task": text}
    is_model = inner[:-1] == ("students",) or inner[-1] in ("teacher", "judge", "model")
    return {"model": text} if is_model and inner[0] != "prompts" else text


def _left_behind(base: dict[str, Any], over: dict[str, Any], location: Location) -> Collection[str]:
    """A new kind of source, or of model, takes the old one's place."""
    if location[:-1] == ("datasets",) or location[-1:] == ("traces",):
        if "file" in over or "split" in over:
            other = ("config", "split") if "file" in over else ("file",)
            return (*other, *("path", "released") * ("hub" in over))
        return _HUB_ONLY if "path" in over else ("path", "released") if "hub" in over else ()
    if over.get("endpoint") and over["endpoint"] != base.get("endpoint"):  # one server's key never goes to another
        return base if over.get("model") else ("api_key_env",) * bool(base.get("endpoint"))
    return base if over.get("model") == STUDENT != base.get("model") else ()


def merge(base: Any, over: Any, location: Location = ()) -> Any:
    """Merges mappings and replaces all else. A mapping of indices changes those items of a list."""
    if not isinstance(over, dict):
        return over
    if isinstance(base, list) and over and all(key.isdecimal() and int(key) < len(base) for key in over):
        return [merge(item, over[str(i)], (*location, i)) if str(i) in over else item for i, item in enumerate(base)]
    base = _spelled_out(base, location) if isinstance(base, str) else base
    if not isinstance(base, dict):
        return over
    replaced = _left_behind(base, over, location)
    base = {key: value for key, value in base.items() if key not in replaced}
    return base | {key: merge(base.get(key), value, (*location, key)) for key, value in over.items()}
