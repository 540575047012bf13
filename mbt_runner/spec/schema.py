"""What a spec may say. The defaults are the paper's hyperparameters."""

from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, WithJsonSchema

from mbt_runner.recipes import RECIPES
from mbt_runner.report.metrics import METRICS
from mbt_stages.engines.interface import Decoding, Effort, Temperature, TopP
from mbt_stages.errors import suggest
from mbt_stages.metrics import Scorer
from mbt_stages.model import Loading
from mbt_stages.settings import Settings
from mbt_stages.stages.grpo import GrpoOptions
from mbt_stages.stages.sft import SftOptions

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Location = tuple[str | int, ...]


class SpecError(Exception):
    """A fault at a place in a spec. The loader adds the file and line."""

    def __init__(self, location: Location, message: str) -> None:
        super().__init__(message)
        self.location = location


def _one_of(kind: str, names: Collection[str]) -> Any:
    def check(value: Any) -> str:
        if (name := str(value).lower()) not in names:
            raise ValueError(f"unknown {kind} '{value}'. {suggest(name, names)}")
        return name

    return BeforeValidator(check)


def _short_for(field: str) -> Callable[[Any], Any]:
    return lambda value: {field: value} if isinstance(value, str) else value


def _switch_or_settings(value: Any) -> Any:
    if not isinstance(value, bool | dict):
        raise ValueError(f"should be true, false or a mapping of settings, not {value!r}.")
    return value if isinstance(value, dict) else {} if value else None


_METHODS = ["mbt", *RECIPES]
MethodName = Annotated[str, _one_of("method", _METHODS), WithJsonSchema({"enum": [*_METHODS]})]
MetricName = Annotated[str, _one_of("metric", METRICS), WithJsonSchema({"enum": [*METRICS]})]
Formulation = Annotated[Literal["s", "r"], _one_of("formulation", ["s", "r"])]
Scale = Annotated[Name, BeforeValidator(lambda value: str(value).lower())]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class ModelSpec(Loading):
    model: Annotated[str, Field(min_length=1)]
    """A hub id, or a Hugging Face folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub. Default: `main`, pinned at first use."""
    max_tokens: PositiveInt | None = None
    """Caps every output of this model."""
    gpus: PositiveInt | None = None
    """GPUs for generation. Default: the fewest that hold the model."""


class JudgeSpec(ModelSpec):
    reasoning_effort: Effort | None = None


class TeacherSpec(JudgeSpec):
    temperature: Temperature = 1.0
    top_p: TopP = 1.0
    top_k: NonNegativeInt = 0


class DatasetSpec(Settings):
    hub: str | None = None
    """A dataset on the Hugging Face hub."""
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    path: str | None = None
    """A JSON, JSON Lines or Parquet file."""
    limit: PositiveInt | None = None
    """Use a sample of this many questions, drawn with `data_seed`."""


class Prompts(Settings):
    """Jinja files that replace the built-in prompts."""

    student: str | None = None
    metacognitive: str | None = None
    synthesize: str | None = None
    solve: str | None = None
    rewrite: str | None = None
    judge: str | None = None


class MethodEntry(Settings):
    method: MethodName
    formulation: Formulation | None = None
    """Of `mbt`: `s` synthesises traces, and `r` rewrites the student's."""
    label: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{1,80}$")] | None = None
    """The row's name."""
    scales: Annotated[list[Scale], Field(min_length=1)] | None = None
    """Narrows where it runs."""
    decoding: Decoding | None = None
    drafts: Decoding | None = None
    sft: SftOptions | None = None
    grpo: Annotated[
        GrpoOptions | None,
        BeforeValidator(
            _switch_or_settings,
            json_schema_input_type=bool | GrpoOptions,
        ),
    ] = None
    """`false` stops after SFT. `true`, or settings, add GRPO to a method without it."""
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """Values to try, such as `{sft.learning_rate: [1e-5, 1e-4]}`. Each combination is a row."""


def _or_text(kind: type[Settings], field: str) -> BeforeValidator:
    return BeforeValidator(_short_for(field), json_schema_input_type=str | kind)


class Spec(Settings):
    extends: str | None = None
    """Another spec to start from. Mappings are merged and lists replaced."""
    name: Name = "experiment"
    """Names the experiment, here and in MLflow. Default: the file's name."""
    runtime: Literal["kubernetes", "local"] = "kubernetes"
    students: dict[Scale, Annotated[ModelSpec, _or_text(ModelSpec, "model")]] = Field(default_factory=dict)
    """The models to tune, by the name of their scale."""
    teacher: Annotated[TeacherSpec, _or_text(TeacherSpec, "model")] | None = None
    judge: Annotated[JudgeSpec, _or_text(JudgeSpec, "model")] | None = None
    datasets: dict[Name, DatasetSpec] = Field(default_factory=dict)
    train: str | None = None
    """The dataset to train on."""
    evaluate: list[str] = Field(default_factory=list)
    """The datasets to evaluate on."""
    scales: Annotated[list[Scale], Field(min_length=1)] | None = None
    """Default: every student."""
    methods: list[Annotated[MethodEntry, _or_text(MethodEntry, "method")]] = Field(default_factory=list)
    formulation: Formulation | None = None
    """For `mbt` entries that name none."""
    metrics: Annotated[list[MetricName], Field(min_length=1)] | None = None
    """The table's columns. Default: `em` and `f1`, and `llm` if there is a judge. `no_answer` is always shown."""
    scorer: Scorer = "mbt"
    """Whose EM and F1: the paper's, or a dataset's own. It also filters traces and rewards GRPO."""
    seeds: Annotated[list[Seed], Field(min_length=1)] = Field(default_factory=lambda: [0])
    """Each repeats training and evaluation."""
    data_seed: Seed = 0
    """Seeds `limit` samples and training traces."""
    decoding: Decoding = Decoding()
    """For evaluation."""
    drafts: Decoding = Decoding()
    """For the students' training traces."""
    sft: SftOptions = SftOptions()
    grpo: GrpoOptions = GrpoOptions()
    prompts: Prompts = Prompts()
    max_failed_share: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """A step fails if more of its rows than this could not be processed."""

    @property
    def columns(self) -> list[str]:
        chosen = self.metrics or ["em", "f1", *(["llm"] if self.judge else [])]
        return list(dict.fromkeys([*chosen, "no_answer"]))

    @property
    def is_judged(self) -> bool:
        return any(METRICS[name].source == "judge" for name in self.columns)
