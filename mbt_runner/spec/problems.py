"""Turns pydantic's complaints into sentences about a spec."""

from typing import Any

from pydantic import ValidationError

from mbt_runner.experiment import NAME_PATTERN
from mbt_runner.spec.schema import Location, SpecError


def _sentence(error: Any) -> str:
    kind, value = error["type"], error["input"]
    if kind == "unknown_key":
        return str(error["msg"])
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind == "missing":
        return "this key is needed."
    if kind == "too_short":
        return "must not be empty."
    if kind == "string_pattern_mismatch":
        named = error["ctx"]["pattern"] == NAME_PATTERN
        return "use up to 63 letters, digits, '.', '_' and '-'." if named else "use one line of up to 80 characters."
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
        location = [part for part in error["loc"] if part != "[key]"]
        key = [error["ctx"]["key"]] if error["type"] == "unknown_key" else []
        problems.append(SpecError((*under, *location, *key), _sentence(error)))
    return problems
