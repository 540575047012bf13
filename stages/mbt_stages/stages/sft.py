"""Supervised fine-tuning on selected traces (Eq. 5, with the settings of Appendix F.3)."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from mbt_stages.attempt import Attempt, Stage
from mbt_stages.prompts import Conversation
from mbt_stages.settings import Settings
from mbt_stages.training.launch import Placement, launch
from mbt_stages.work import Summary


class SftOptions(Placement):
    """The defaults are those of the paper's Appendix F.3."""

    learning_rate: PositiveFloat = 1e-4
    """At its peak."""
    batch_size: PositiveInt = 128
    """Rows in an update, over all GPUs."""
    epochs: PositiveInt = 1
    """Passes over the traces."""
    schedule: Literal["cosine", "linear", "constant_with_warmup"] = "cosine"
    """Of the learning rate, after its warm-up."""
    warmup_ratio: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of updates over which the learning rate rises."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's."""
    max_grad_norm: PositiveFloat = 0.3
    """A longer gradient is scaled down to this."""
    max_length: PositiveInt = 32768
    """A row with more tokens than this, or than the model's context, is dropped and counted."""


class Sft(Settings):
    options: SftOptions
    conversation: Conversation
    seed: int
    smoke: bool | None = None
    """Two updates, on the longest rows."""


def run(settings: Sft, attempt: Attempt) -> Summary:
    from mbt_stages.training.sft import train

    return launch(train, settings, attempt)


STAGE = Stage("sft", 1, "training", Sft, run)
