"""GRPO with the answer's F1 as its reward, or a user's own (Eq. 8 and 9, with the settings of Appendix F.1)."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from mbt_stages.attempt import Attempt, Stage
from mbt_stages.function import Code
from mbt_stages.metrics import Scorer
from mbt_stages.prompts import Conversation
from mbt_stages.settings import UNKEYED, Settings
from mbt_stages.training.launch import Placement, launch
from mbt_stages.work import Summary


class GrpoOptions(Placement):
    steps: PositiveInt = 60
    """Batches of rollouts."""
    batch_size: PositiveInt = 512
    """Prompts in a batch."""
    update_size: PositiveInt = 256
    """Prompts in an optimiser update. It must divide `batch_size`, unless it is larger."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Rollouts for each prompt."""
    max_tokens: PositiveInt = 4096
    """Of a rollout."""
    temperature: Annotated[float, Field(gt=0, le=2)] = 1.0
    """Of the rollouts. Top-p and top-k are off, since they would bias the importance ratio."""
    learning_rate: PositiveFloat = 1e-6
    """It is constant."""
    weight_decay: NonNegativeFloat = 0.1
    """AdamW's."""
    max_grad_norm: PositiveFloat = 1.0
    """A longer gradient is scaled down to this."""
    kl_coefficient: NonNegativeFloat = 1e-3
    """The weight of the distance from the starting model. 0 also saves its passes."""
    clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """How far the importance ratio may move from 1."""
    average: Literal["sequence", "token"] = "sequence"
    """`sequence` is Eq. 9, a mean over each sequence's tokens. `token` weighs all tokens of a batch alike."""
    rollout_memory: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, UNKEYED] = None
    """The share of each GPU's memory that vLLM takes while it samples. Default: what training leaves."""

    @property
    def prompts_per_update(self) -> int:
        return min(self.update_size, self.batch_size)

    @property
    def updates_per_batch(self) -> int:
        return self.batch_size // self.prompts_per_update


class Grpo(Settings):
    options: GrpoOptions
    conversation: Conversation
    scorer: Scorer
    reward: Literal["em"] | Code | None = None
    """Default: F1."""
    seed: int
    smoke: bool | None = None
    """Takes the longest prompts first."""


def run(settings: Grpo, attempt: Attempt) -> Summary:
    from mbt_stages.training.grpo import train

    return launch(train, settings, attempt)


STAGE = Stage("grpo", 1, "training", Grpo, run)
