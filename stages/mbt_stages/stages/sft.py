"""Supervised fine-tuning on selected traces (Eq. 5, with the settings of Appendix F.3)."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from mbt_stages.attempt import Attempt, Stage
from mbt_stages.prompts import Conversation
from mbt_stages.settings import Settings
from mbt_stages.training.launch import Placement, launch
from mbt_stages.work import Summary


class SftOptions(Placement):
    learning_rate: PositiveFloat = 1e-4
    batch_size: PositiveInt = 128
    """Rows in an update, over all GPUs."""
    epochs: PositiveInt = 1
    schedule: Literal["cosine", "linear", "constant_with_warmup"] = "cosine"
    warmup_ratio: Annotated[float, Field(ge=0, lt=1)] = 0.1
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 0.3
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
