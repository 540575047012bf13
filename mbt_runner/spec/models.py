"""How a spec names a model, a dataset or a set of traces."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt, PositiveInt

from mbt_stages.data.layout import Columns
from mbt_stages.data.sources import HubFile
from mbt_stages.engines.interface import Effort, Temperature, TopP
from mbt_stages.model import Loading, Url, Variable
from mbt_stages.settings import UNKEYED, Settings

STUDENT, RELEASED = "student", "released"


def or_text(kind: type[Settings], expand: Callable[[str], dict[str, Any]]) -> BeforeValidator:
    """Lets a mapping be written as one piece of text."""
    return BeforeValidator(lambda v: expand(v) if isinstance(v, str) else v, json_schema_input_type=str | kind)


def or_name(kind: type["ModelSpec"]) -> BeforeValidator:
    return or_text(kind, lambda name: {"model": name})


def traces_from(text: str) -> dict[str, Any]:
    return {RELEASED: True} if text.lower() == RELEASED else {"path": text}


class ModelSpec(Loading):
    """Text alone is its `model`."""

    model: Annotated[str, Field(min_length=1)]
    """A hub id or a Hugging Face folder, with safetensors weights and a chat template. Or an endpoint's model."""
    revision: str | None = None
    """A branch, tag or commit on the hub. Default: `main`, pinned at first use. At an endpoint, any version name."""
    max_tokens: PositiveInt | None = None
    """Caps its every output. Default for the teacher and the judge: 32,768, or 8,192 for a hosted judge."""
    gpus: Annotated[PositiveInt | None, UNKEYED] = None
    """GPUs for each replica that generates. Default: the fewest that hold the model."""
    replicas: Annotated[PositiveInt | None, UNKEYED] = None
    """Copies that generate side by side, as far as the budget allows. Default: as many as are worth their start."""
    endpoint: Url | None = None
    """The base URL of an OpenAI-compatible server that has the model, which then takes no GPU and cannot be tuned."""
    api_key_env: Variable | None = None
    """The environment variable that holds the endpoint's key. Without it, no key is sent."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 16
    """Most requests to the endpoint at once."""
    request: dict[str, JsonValue] = Field(default_factory=dict)
    """More fields for each request to the endpoint. `null` leaves one out."""

    def capped(self, tokens: int) -> int:
        return min(tokens, self.max_tokens or tokens)


class JudgeSpec(ModelSpec):
    """A model that answers at temperature 0."""

    reasoning_effort: Effort | None = None
    """For a model whose template or server takes one."""


class TeacherSpec(JudgeSpec):
    """A model that writes traces. For `student`, what is not set here comes from `drafts`."""

    temperature: Temperature = 1.0
    """0 takes the likeliest token."""
    top_p: TopP = 1.0
    """1 turns it off."""
    top_k: NonNegativeInt = 0
    """0 turns it off."""

    @property
    def is_student(self) -> bool:
        return self.model == STUDENT and not self.endpoint


class PrunerSpec(ModelSpec):
    """A model that rates the parts of a trace."""

    dtype: Literal["bfloat16", "float32"] = "float32"
    """Pruning ranks by differences that bfloat16 would round away."""


class SourceSpec(Settings):
    hub: str | None = None
    """A dataset on the Hugging Face hub."""
    config: str | None = None
    """Of a hub dataset that has several."""
    split: str | None = None
    """Of a hub dataset."""
    file: HubFile | None = None
    """One file of a hub dataset, in place of a split."""
    revision: str | None = None
    """A branch, tag or commit on the hub. Default: `main`, pinned at first use."""
    path: str | None = None
    """Or a JSON, JSON Lines, CSV, TSV or Parquet file."""


class DatasetSpec(SourceSpec):
    """Questions with their answers, and any passages."""

    columns: Columns | None = None
    """Needed only where the usual names are not used."""
    limit: PositiveInt | None = None
    """Use a sample of this many questions, drawn with `data_seed`. A larger limit keeps those of a smaller one."""


class TracesSpec(SourceSpec):
    """Traces that were made elsewhere. Text alone is their `path`, or `released`."""

    released: bool = False
    """Use the ones that the paper's authors released for this method and student."""
    column: str | None = None
    """Default: `trace` for the methods that train on five phases, and `response`, a whole output, for the others."""
    keep: Literal["first", "all"] = "first"
    """Which of a question's valid traces to use."""
