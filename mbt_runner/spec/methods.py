"""What an entry of a spec's `methods` may say."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from mbt_runner.experiment import Name
from mbt_runner.recipes import PRUNINGS, RECIPES
from mbt_runner.spec.functions import functions_or
from mbt_runner.spec.models import ModelSpec, TeacherSpec, TracesSpec, or_name, or_text, traces_from
from mbt_runner.spec.phases import PhaseChanges
from mbt_runner.spec.sections import GrpoSpec, LimoProOptions, Prompts, TokenSkipOptions
from mbt_stages.engines.interface import Decoding
from mbt_stages.errors import suggest
from mbt_stages.settings import Settings, one_or_more
from mbt_stages.stages.sft import SftOptions

Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,80}$")]


def one_of(kind: str, names: Collection[str]) -> Any:
    def check(value: Any) -> str:
        if (name := str(value).lower()) not in names:
            raise ValueError(f"unknown {kind} '{value}'. {suggest(name, names)}")
        return name

    return BeforeValidator(check)


def _switch_or_settings(value: Any) -> Any:
    if not isinstance(value, bool | dict):
        raise ValueError(f"should be true, false or a mapping of settings, not {value!r}.")
    return value if isinstance(value, dict) else {} if value else None


_METHODS, _SOURCES = ["mbt", *RECIPES], ["student", "teacher", "distilled", "synthesis"]
MethodName = Annotated[str, one_of("method", _METHODS), WithJsonSchema({"enum": [*_METHODS]})]
Formulation = Annotated[Literal["s", "r"], one_of("formulation", ["s", "r"])]
Scale = Annotated[Name, BeforeValidator(lambda value: str(value).lower())]
Teacher = Annotated[TeacherSpec, or_name(TeacherSpec)]
_Filter = Annotated[str, functions_or("filter", ["exact_match", "wrong"])]
_Change = Annotated[str, functions_or("change", ["rewrite", *PRUNINGS])]
_Function = Annotated[str, functions_or("filter", [])]
_MOST_PARTS = Field(max_length=16)


class MethodEntry(Settings):
    """One row at each scale. Text alone is its `method`."""

    method: MethodName | None = None
    """One of the paper's recipes."""
    formulation: Formulation | None = None
    """Of `mbt`: `s` synthesises traces, and `r` rewrites the student's."""
    label: Line | None = None
    """The row's name. Default: the method's."""
    group: Line | None = None
    """Rows of one group stand together, and are ranked among themselves."""
    hidden: bool = False
    """Leaves it out of tables and figures, as for a `base` that is only there for AES."""
    scales: Annotated[list[Scale], Field(min_length=1)] | None = None
    """Narrows where it runs."""
    model: Annotated[ModelSpec, or_name(ModelSpec)] | None = None
    """Takes the student's place. With no recipe it is only evaluated."""
    start: str | None = None
    """The label of an earlier row, whose tuned model takes the student's place."""
    source: Annotated[Literal["student", "teacher", "distilled", "synthesis"], one_of("source", _SOURCES)] | None = None
    """Who writes the traces that SFT trains on."""
    traces: Annotated[TracesSpec, or_text(TracesSpec, traces_from)] | None = None
    """Takes them from a file or the hub instead. `released` names the authors'."""
    filter: Annotated[list[_Filter], _MOST_PARTS, one_or_more(_Filter)] = Field(default_factory=list)
    """Chooses among the source's traces, after the method's own filter."""
    change: Annotated[list[_Change], _MOST_PARTS, one_or_more(_Change)] = Field(default_factory=list)
    """Applied to those in order, after the method's own changes."""
    final_filter: Annotated[list[_Function], _MOST_PARTS, one_or_more(_Function)] = Field(default_factory=list)
    """Chooses among the changed traces."""
    teacher: Teacher | None = None
    """Writes this row's traces in place of the spec's teacher, and takes none of that one's settings."""
    phases: PhaseChanges = Field(default_factory=dict)
    """Changes the spec's, for this row."""
    prompts: Prompts | None = None
    """Overrides the spec's."""
    drop_leaks: bool | None = None
    """Overrides the spec's."""
    decoding: Decoding | None = None
    """Overrides the spec's."""
    drafts: Decoding | None = None
    """Overrides the spec's."""
    tokenskip: TokenSkipOptions | None = None
    """Overrides the spec's."""
    limopro: LimoProOptions | None = None
    """Overrides the spec's."""
    sft: SftOptions | None = None
    """Overrides the spec's."""
    grpo: Annotated[GrpoSpec | None, BeforeValidator(_switch_or_settings, json_schema_input_type=bool | GrpoSpec)] = (
        None
    )
    """`false` stops after SFT. `true`, or settings, add GRPO to a recipe without it."""
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """Values to try, such as `{sft.learning_rate: [1e-5, 1e-4]}`. Each combination is a row."""
