"""How a spec names a model, a dataset or a set of traces."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from mbt_stages.engines.interface import Effort, Temperature, TopP
from mbt_stages.model import Loading
from mbt_stages.settings import UNKEYED, Settings


def or_text(kind: type[Settings], expand: Callable[[str], dict[str, Any]]) -> BeforeValidator:
    """Lets a mapping be written as one piece of text."""
    return BeforeValidator(lambda v: expand(v) if isinstance(v, str) else v, json_schema_input_type=str | kind)


def or_name(kind: type["ModelSpec"]) -> BeforeValidator:
    return or_text(kind, lambda name: {"model": name})


class ModelSpec(Loading):
    model: Annotated[str, Field(min_length=1)]
    """A hub id, or a Hugging Face folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub. Default: `main`, pinned at first use."""
    max_tokens: PositiveInt | None = None
    """Caps every output of this model."""
    gpus: Annotated[PositiveInt | None, UNKEYED] = None
    """GPUs for each replica that generates. Default: the fewest that hold the model."""
    replicas: Annotated[PositiveInt | None, UNKEYED] = None
    """Copies that generate side by side, as far as the budget allows. Default: as many as are worth their start."""

    def capped(self, tokens: int) -> int:
        return min(tokens, self.max_tokens or tokens)


class JudgeSpec(ModelSpec):
    reasoning_effort: Effort | None = None


class TeacherSpec(JudgeSpec):
    temperature: Temperature = 1.0
    top_p: TopP = 1.0
    top_k: NonNegativeInt = 0


class PrunerSpec(ModelSpec):
    dtype: Literal["bfloat16", "float32"] = "float32"
    """Pruning ranks by differences that bfloat16 would round away."""


class SourceSpec(Settings):
    hub: str | None = None
    """A dataset on the Hugging Face hub."""
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    path: str | None = None
    """A JSON, JSON Lines or Parquet file."""


class DatasetSpec(SourceSpec):
    limit: PositiveInt | None = None
    """Use a sample of this many questions, drawn with `data_seed`."""


class TracesSpec(SourceSpec):
    released: bool = False
    """Use the ones that the paper's authors released for this method and student."""
    column: str | None = None
    """Default: `trace` for the methods that train on five phases, and `response`, a whole output, for the others."""
    keep: Literal["first", "all"] = "first"
    """Which of a question's valid traces to use."""
