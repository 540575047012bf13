"""The base of all settings, and how settings become keys and seeds."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from mbt_stages.errors import suggest

UNKEYED = object()
"""Marks a field, through `Annotated`, that cannot change a step's result."""


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                context = {"key": key, "hint": suggest(key, cls.model_fields)}
                raise PydanticCustomError("unknown_key", "unknown key. {hint}", context)
        return data


def one_or_more(item: Any) -> BeforeValidator:
    """Lets a list of one be written without its brackets."""
    return BeforeValidator(lambda v: v if isinstance(v, list) else [v], json_schema_input_type=item | list[item])


def _keyed_fields(settings: BaseModel) -> dict[str, Any]:
    # None is left out, so a release can add a setting that is off by default without changing any key.
    fields = type(settings).model_fields
    return {name: value for name, value in settings if value is not None and UNKEYED not in fields[name].metadata}


def digest(*parts: Any) -> str:
    """A hash of JSON data and of the keyed fields of settings."""
    text = json.dumps(parts, sort_keys=True, default=_keyed_fields)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def row_seed(seed: int, row: str, sample: int = 0) -> int:
    """A row's own seed, so that its sample does not depend on its neighbours or on a restart."""
    return int(digest(seed, row, sample)[:15], 16)
