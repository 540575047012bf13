"""What a spec may say. The defaults are the paper's hyperparameters."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from mbt_runner.experiment import Across, Name
from mbt_runner.recipes import RECIPES
from mbt_runner.report.metrics import METRICS
from mbt_runner.spec.models import (
    DatasetSpec,
    JudgeSpec,
    ModelSpec,
    PrunerSpec,
    TeacherSpec,
    TracesSpec,
    or_name,
    or_text,
)
from mbt_stages.engines.interface import Decoding
from mbt_stages.errors import suggest
from mbt_stages.metrics import Scorer
from mbt_stages.rubrics import RubricName
from mbt_stages.settings import Settings
from mbt_stages.stages.grpo import GrpoOptions
from mbt_stages.stages.prune import Fraction
from mbt_stages.stages.sft import SftOptions

Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,80}$")]
Location = tuple[str | int, ...]
RELEASED = "released"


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


def _switch_or_settings(value: Any) -> Any:
    if not isinstance(value, bool | dict):
        raise ValueError(f"should be true, false or a mapping of settings, not {value!r}.")
    return value if isinstance(value, dict) else {} if value else None


def traces_from(text: str) -> dict[str, Any]:
    return {RELEASED: True} if text.lower() == RELEASED else {"path": text}


_METHODS = ["mbt", *RECIPES]
MethodName = Annotated[str, _one_of("method", _METHODS), WithJsonSchema({"enum": [*_METHODS]})]
MetricName = Annotated[str, _one_of("metric", METRICS), WithJsonSchema({"enum": [*METRICS]})]
Formulation = Annotated[Literal["s", "r"], _one_of("formulation", ["s", "r"])]
Scale = Annotated[Name, BeforeValidator(lambda value: str(value).lower())]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Pruner = Annotated[PrunerSpec, or_name(PrunerSpec)]


class TokenSkipOptions(Settings):
    model: Pruner = PrunerSpec(model="microsoft/llmlingua-2-xlm-roberta-large-meetingbank")
    """An LLMLingua-2 model."""
    ratios: Annotated[list[Fraction], Field(min_length=1)] = [0.5, 0.6, 0.7, 0.8, 0.9, 1.0]  # noqa: RUF012
    """The share of a trace's tokens to keep is drawn from these."""
    ratio: Fraction = 1.0
    """The one that evaluation asks for."""


class LimoProOptions(Settings):
    model: Pruner = PrunerSpec(model="Qwen/Qwen3-0.6B")
    """Its perplexity rates each step."""
    drop: Fraction = 0.5
    """The share of each functional kind of step that goes."""


class Prompts(Settings):
    """Jinja files that replace the built-in prompts."""

    student: str | None = None
    metacognitive: str | None = None
    synthesize: str | None = None
    solve: str | None = None
    rewrite: str | None = None
    tokenskip: str | None = None
    segment: str | None = None
    judge: str | None = None
    inclusion: str | None = None
    rrp: str | None = None
    mqi: str | None = None


class MethodEntry(Settings):
    method: MethodName
    formulation: Formulation | None = None
    """Of `mbt`: `s` synthesises traces, and `r` rewrites the student's."""
    label: Line | None = None
    """The row's name."""
    group: Line | None = None
    """Rows of one group stand together, and are ranked among themselves."""
    hidden: bool = False
    """Leaves it out of tables and figures, as for a `base` that is only there for AES."""
    scales: Annotated[list[Scale], Field(min_length=1)] | None = None
    """Narrows where it runs."""
    traces: Annotated[TracesSpec, or_text(TracesSpec, traces_from)] | None = None
    """Takes its traces from a file or the hub instead of writing them. `released` names the authors'."""
    drop_leaks: bool | None = None
    decoding: Decoding | None = None
    drafts: Decoding | None = None
    tokenskip: TokenSkipOptions | None = None
    limopro: LimoProOptions | None = None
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


class Spec(Settings):
    extends: str | None = None
    """Another spec to start from. Mappings are merged and lists replaced."""
    include: list[str] = Field(default_factory=list)
    """Specs to run as one experiment, each with its own table. All else that this spec says is laid over each."""
    name: Name = "experiment"
    """Names the experiment, here and in MLflow. Default: the file's name."""
    runtime: Literal["kubernetes", "local"] = "kubernetes"
    students: dict[Scale, Annotated[ModelSpec, or_name(ModelSpec)]] = Field(default_factory=dict)
    """The models to tune, by the name of their scale."""
    teacher: Annotated[TeacherSpec, or_name(TeacherSpec)] | None = None
    judge: Annotated[JudgeSpec, or_name(JudgeSpec)] | None = None
    inclusion_judge: Literal["teacher", "judge"] = "teacher"
    """Which of the two judges answer inclusion."""
    datasets: dict[Name, DatasetSpec] = Field(default_factory=dict)
    train: str | None = None
    """The dataset to train on."""
    evaluate: list[str] = Field(default_factory=list)
    """The datasets to evaluate on."""
    scales: Annotated[list[Scale], Field(min_length=1)] | None = None
    """Default: every student."""
    methods: list[Annotated[MethodEntry, or_text(MethodEntry, lambda name: {"method": name})]] = Field(
        default_factory=list
    )
    formulation: Formulation | None = None
    """For `mbt` entries that name none."""
    metrics: Annotated[list[MetricName], Field(min_length=1)] | None = None
    """The table's columns. Default: `em` and `f1`, and `llm` if there is a judge. `no_answer` is always shown."""
    title: Line | None = None
    """Of the table. Default: the name."""
    across: Across = "datasets"
    """What stands side by side in the table. With `metrics`, datasets and scales both run down it."""
    show_training: bool = False
    """Adds columns that tick which rows had SFT and GRPO."""
    scorer: Scorer = "mbt"
    """Whose EM and F1: the paper's, or a dataset's own. It also filters traces and rewards GRPO."""
    seeds: Annotated[list[Seed], Field(min_length=1)] = Field(default_factory=lambda: [0])
    """Each repeats training and evaluation."""
    data_seed: Seed = 0
    """Seeds `limit` samples and training traces."""
    drop_leaks: bool = False
    """Drops five-phase traces that seem to mention the given answer or the draft. They are counted either way."""
    decoding: Decoding = Decoding()
    """For evaluation."""
    drafts: Decoding = Decoding()
    """For the students' training traces."""
    tokenskip: TokenSkipOptions = TokenSkipOptions()
    limopro: LimoProOptions = LimoProOptions()
    sft: SftOptions = SftOptions()
    grpo: GrpoOptions = GrpoOptions()
    prompts: Prompts = Prompts()
    max_failed_share: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """A step fails if more of its rows than this could not be processed."""

    @property
    def columns(self) -> list[str]:
        chosen = self.metrics or ["em", "f1", *(["llm"] if self.judge else [])]
        return list(dict.fromkeys([*chosen, "no_answer"]))

    def role_for(self, rubric: RubricName) -> Literal["teacher", "judge"]:
        return self.inclusion_judge if rubric == "inclusion" else "judge"
