"""Which weights a step loads, and how."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from mbt_stages.settings import UNKEYED, Settings

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
REPO_PATTERN = r"^\w[\w.-]*(/\w[\w.-]*)?$"
Repo = Annotated[str, Field(pattern=REPO_PATTERN)]
"""The hub's libraries would take a path for a name."""
Commit = Annotated[str, Field(pattern=r"^[\w-]+$")]
FileName = Annotated[str, Field(pattern=r"^[^/\x00]*[^/\x00.][^/\x00]*$")]
URL_PATTERN, VARIABLE_PATTERN = r"^https?://[^\s@?#/]+(/[^\s?#]*)?$", r"^[A-Z_][A-Z0-9_]{0,63}$"
Url = Annotated[str, Field(pattern=URL_PATTERN)]
"""With no place for a password, since it is recorded."""
Variable = Annotated[str, Field(pattern=VARIABLE_PATTERN)]
Key = Annotated[str, Field(pattern=r"^[a-z]+-[0-9a-f]{24}$")]


class Weights(Settings):
    """A hub commit, the files of an uploaded folder, or the output of a training step."""

    name: Annotated[str, UNKEYED]
    size: Annotated[int, UNKEYED]
    """Bytes of weights, from which a Job's GPUs and memory are sized."""
    hub: Repo | None = None
    commit: Commit | None = None
    files: dict[FileName, Sha256] | None = None
    step: Key | None = None


class EngineOptions(Settings):
    """Options of `vllm serve` that change its speed and memory, not its results."""

    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of each GPU's memory that it takes."""
    max_num_seqs: PositiveInt | None = None
    """Most requests in a batch."""
    max_num_batched_tokens: PositiveInt | None = None
    """Most tokens in a batch."""
    enforce_eager: bool | None = None
    """Starts sooner, without compiling."""


class Loading(Settings):
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Of the computation, where the hardware has it. Training always keeps float32 master weights."""
    quantization: str | None = None
    """A vLLM quantisation method, used for generation."""
    context: PositiveInt | None = None
    """Most tokens in prompt and output together. Default: the model's own limit."""
    trust_remote_code: bool | None = None
    """Runs the Python files that come with the model. On a cluster, the site must allow it."""
    engine: Annotated[Literal["vllm", "transformers"] | None, UNKEYED] = None
    """Default: vLLM where there is a GPU and vLLM is installed, else transformers. It also samples GRPO's rollouts."""
    engine_options: Annotated[EngineOptions, UNKEYED] = EngineOptions()
    """For vLLM."""


class Endpoint(Settings):
    """A model that someone else serves."""

    model: str
    version: str
    """Its `revision`, or else its URL."""
    request: dict[str, Any]
    url: Annotated[Url, UNKEYED]
    api_key_env: Annotated[Variable | None, UNKEYED]
    concurrency: Annotated[PositiveInt, UNKEYED]


class Model(Loading):
    weights: Weights
    """Only a name, for an endpoint."""
    endpoint: Endpoint | None = None

    @property
    def trust(self) -> dict[str, Any]:
        """For `from_pretrained`, which would otherwise ask on the terminal."""
        return {"trust_remote_code": bool(self.trust_remote_code)}
