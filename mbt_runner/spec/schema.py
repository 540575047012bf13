"""What a spec may say. The defaults are the paper's hyperparameters."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, WithJsonSchema

from mbt_runner.experiment import Across, Name
from mbt_runner.report.metrics import HIGHER, LOWER, METRICS, NEITHER, Metric
from mbt_runner.spec.functions import functions_or
from mbt_runner.spec.methods import Formulation, Line, MethodEntry, Scale, Teacher, one_of
from mbt_runner.spec.models import DatasetSpec, JudgeSpec, ModelSpec, or_name, or_text
from mbt_runner.spec.phases import PhaseChanges
from mbt_runner.spec.sections import GrpoSpec, LimoProOptions, Prompts, TokenSkipOptions
from mbt_stages.engines.interface import Decoding
from mbt_stages.metrics import Scorer
from mbt_stages.rubrics import RubricName
from mbt_stages.settings import Settings
from mbt_stages.stages.sft import SftOptions


class OwnMetric(Settings):
    """The mean of a function over the outputs. Text alone is its `function`."""

    function: Annotated[str, functions_or("metric", [])]
    """It returns a number, or None to leave a question out."""
    name: Name | None = None
    """Of its column. Default: the function's."""
    better: Literal["higher", "lower"] | None = None
    """Default: no row is marked as the best."""

    @property
    def column(self) -> str:
        return self.name or self.function.rpartition(":")[2]

    @property
    def metric(self) -> Metric:
        return Metric(self.column, "own", 3, {"higher": HIGHER, "lower": LOWER, None: NEITHER}[self.better])


def _kind_of_metric(value: Any) -> str:
    return "[own]" if isinstance(value, dict | OwnMetric) or ".py" in str(value) else "[built in]"


Seed = Annotated[int, Field(ge=0, lt=2**32)]
AnyMetric = Annotated[
    Annotated[str, one_of("metric", METRICS), WithJsonSchema({"enum": [*METRICS]}), Tag("[built in]")]
    | Annotated[OwnMetric, or_text(OwnMetric, lambda text: {"function": text}), Tag("[own]")],
    Discriminator(_kind_of_metric),
]


class Spec(Settings):
    """Paths are relative to the file that names them."""

    extends: str | None = None
    """Another spec to start from. Mappings are merged and lists replaced. `name` and `title` are not inherited."""
    include: list[str] = Field(default_factory=list)
    """Specs to run as one experiment, each with its own table. All else that this spec says is laid over each."""
    name: Name = "experiment"
    """Names the experiment, here and in MLflow. Default: the file's name."""
    runtime: Literal["kubernetes", "local"] = "kubernetes"
    """Where it runs."""
    students: dict[Scale, Annotated[ModelSpec, or_name(ModelSpec)]] = Field(default_factory=dict)
    """The models to tune, by the name of their scale."""
    teacher: Teacher | None = None
    """Writes and rewrites traces. `student` has each student do that itself."""
    judge: Annotated[JudgeSpec, or_name(JudgeSpec)] | None = None
    """Needed only by judged metrics."""
    inclusion_judge: Literal["teacher", "judge"] = "teacher"
    """Which of the two judges answer inclusion."""
    datasets: dict[Name, DatasetSpec] = Field(default_factory=dict)
    """By name."""
    train: str | None = None
    """The dataset to train on."""
    evaluate: list[str] = Field(default_factory=list)
    """The datasets to evaluate on."""
    overlap: Literal["stop", "drop", "allow"] = "stop"
    """For a question that is in both. `drop` leaves it out of the training data."""
    scales: Annotated[list[Scale], Field(min_length=1)] | None = None
    """Default: every student."""
    methods: list[Annotated[MethodEntry, or_text(MethodEntry, lambda name: {"method": name})]] = Field(
        default_factory=list
    )
    """The table's rows."""
    formulation: Formulation | None = None
    """For `mbt` entries that name none."""
    metrics: Annotated[list[AnyMetric], Field(min_length=1)] | None = None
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
    """Each repeats training and evaluation. Default: `[0]`."""
    data_seed: Seed = 0
    """Seeds `limit` samples and training traces."""
    drop_leaks: bool = False
    """Drops five-phase traces that seem to mention the given answer or the draft. They are counted either way."""
    decoding: Decoding = Decoding()
    """For evaluation."""
    drafts: Decoding = Decoding()
    """For the students' training traces."""
    tokenskip: TokenSkipOptions = TokenSkipOptions()
    """For pruning tokens."""
    limopro: LimoProOptions = LimoProOptions()
    """For pruning steps."""
    sft: SftOptions = SftOptions()
    """For supervised fine-tuning."""
    grpo: GrpoSpec = GrpoSpec()
    """For reinforcement learning."""
    phases: PhaseChanges = Field(default_factory=dict)
    """Changes `understanding`, `planning`, `execution`, `correction` or `verification`, or adds a phase."""
    prompts: Prompts = Prompts()
    """Files that replace the built-in ones."""
    max_failed_share: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """A step fails if more of its rows than this could not be processed."""

    @property
    def columns(self) -> list[str]:
        chosen = self.metrics or ["em", "f1", *(["llm"] if self.judge else [])]
        return list(dict.fromkeys([*(m if isinstance(m, str) else m.column for m in chosen), "no_answer"]))

    @property
    def own_metrics(self) -> dict[str, OwnMetric]:
        return {metric.column: metric for metric in self.metrics or () if isinstance(metric, OwnMetric)}

    def role_for(self, rubric: RubricName) -> Literal["teacher", "judge"]:
        return self.inclusion_judge if rubric == "inclusion" else "judge"
