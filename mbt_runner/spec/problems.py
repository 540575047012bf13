"""A spec's faults, and pydantic's complaints as such."""

from typing import Any

from pydantic import ValidationError

from mbt_runner.experiment import NAME_PATTERN
from mbt_stages.data.sources import FILE_PATTERN
from mbt_stages.model import URL_PATTERN, VARIABLE_PATTERN

Location = tuple[str | int, ...]
_PATTERNS = {
    NAME_PATTERN: "use up to 63 letters, digits, '.', '_' and '-'.",
    FILE_PATTERN: "should be a path within the repository, such as data/test.csv.",
    URL_PATTERN: "should be a URL such as https://host/v1, with no password or query. Put a key in `api_key_env`.",
    VARIABLE_PATTERN: "should be the name of an environment variable, such as OPENAI_API_KEY, and never the key.",
}


class SpecError(Exception):
    """A fault at a place in a spec. The loader adds the file and line."""

    def __init__(self, location: Location, message: str) -> None:
        super().__init__(message)
        self.location = location


def _sentence(error: Any) -> str:
    kind, value = error["type"], error["input"]
    if kind == "unknown_key":
        return str(error["msg"])
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind == "missing":
        return "this key is needed."
    if kind in ("too_short", "string_too_short"):
        return "must not be empty."
    if kind == "too_long":
        return f"may have {error['ctx']['max_length']} items."
    if kind == "string_pattern_mismatch":
        return _PATTERNS.get(error["ctx"]["pattern"], "use one line of up to 80 characters.")
    if kind in ("int_type", "float_type") and isinstance(value, str):
        return f"should be a number, with no quotes or separators, not {value[:60]!r}."
    wanted = {
        "model_type": "should be a mapping, such as {key: value}",
        "dict_type": "should be a mapping, such as {key: value}",
        "list_type": "should be a list, such as [a, b]",
        "string_type": "should be text (quote it if it looks like a number)",
    }.get(kind) or error["msg"].removeprefix("Input ")
    return f"{wanted}, not {'empty' if value is None else repr(value)[:60]}."


def problems_in(invalid: ValidationError, under: Location = ()) -> list[SpecError]:
    problems = []
    for error in invalid.errors():
        location = [part for part in error["loc"] if not str(part).startswith("[")]  # a key, or a union's tag
        key = [error["ctx"]["key"]] if error["type"] == "unknown_key" else []
        problems.append(SpecError((*under, *location, *key), _sentence(error)))
    return problems
