"""The sections of settings that a spec has at its top, and that a method's entry may override."""

from typing import Annotated

from pydantic import Field

from mbt_runner.spec.functions import functions_or
from mbt_runner.spec.models import PrunerSpec, or_name
from mbt_stages.settings import Settings
from mbt_stages.stages.grpo import GrpoOptions
from mbt_stages.stages.prune import Fraction

Pruner = Annotated[PrunerSpec, or_name(PrunerSpec)]
JUDGING = ("judge", "inclusion", "rrp", "mqi")


class TokenSkipOptions(Settings):
    """Of the `tokenskip` change."""

    model: Pruner = PrunerSpec(model="microsoft/llmlingua-2-xlm-roberta-large-meetingbank")
    """An LLMLingua-2 model."""
    ratios: Annotated[list[Fraction], Field(min_length=1)] = [0.5, 0.6, 0.7, 0.8, 0.9, 1.0]  # noqa: RUF012
    """The share of a trace's tokens to keep is drawn from these."""
    ratio: Fraction = 1.0
    """The one that evaluation asks for."""


class LimoProOptions(Settings):
    """Of the `limopro` change."""

    model: Pruner = PrunerSpec(model="Qwen/Qwen3-0.6B")
    """Its perplexity rates each step."""
    drop: Fraction = 0.5
    """The share of each functional kind of step that goes."""


class GrpoSpec(GrpoOptions):
    """The defaults are those of the paper's Appendix F.1."""

    reward: Annotated[str, functions_or("reward", ["f1", "em"])] = "f1"
    """Of each rollout."""


class Prompts(Settings):
    """Jinja files that replace the built-in prompts. An entry may replace all but the last four."""

    student: str | None = None
    """Sent to students, in training and evaluation."""
    metacognitive: str | None = None
    """The system prompt of the `prompt` method."""
    synthesize: str | None = None
    """Sent to the teacher, for MBT-S. It also gets `answer` and `aliases`, as all below but `tokenskip` do."""
    solve: str | None = None
    """MBT-R's first turn with the teacher."""
    rewrite: str | None = None
    """MBT-R's second turn. It gets `draft`."""
    tokenskip: str | None = None
    """Follows `student` where the ratio is below 1. It gets `ratio`."""
    segment: str | None = None
    """Asks the teacher for LIMOPro's steps. It gets `sentences`."""
    judge: str | None = None
    """For the LLM score. It gets `prediction`."""
    inclusion: str | None = None
    """For answer inclusion. It gets `trace`."""
    rrp: str | None = None
    """For RRP. It gets `paragraphs`."""
    mqi: str | None = None
    """For MQI. It gets `trace`."""
