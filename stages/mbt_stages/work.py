"""The records that pass between the scheduler and a container."""

from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from mbt_stages.function import Code
from mbt_stages.model import Endpoint, Key, Model
from mbt_stages.progress import Cause

FORMAT = 1
"""The version of the store's layout and of these records."""

Kind = Literal["plain", "preparation", "inference", "pruning", "training"]


class Step(BaseModel):
    """One stage applied to the outputs of other steps."""

    key: Key
    name: str
    stage: str
    version: int
    kind: Kind
    settings: dict[str, Any]
    inputs: dict[str, Key] = {}
    model: Model | None = None
    after: list[Key] = []
    """Steps that it waits for, though nothing in its result comes from them."""
    gpus: NonNegativeInt = 0
    """For training, or for one replica of a model that generates."""
    gpu_gib: float = 0
    """The least memory that each of them may have."""
    replicas: PositiveInt | None = 1
    """None for as many as are worth their start."""
    rows: int = 0
    """How many it is expected to have."""
    gpu_hours: float = 0
    """By the cost model. The scheduler orders and widens Jobs by it."""
    gathers: bool = False
    """Its model is costly to start, so it waits for other steps that could share the Job."""

    @property
    def endpoint(self) -> Endpoint | None:
        return self.model.endpoint if self.model else None

    @property
    def code(self) -> Code | None:
        """The user's function that it runs."""
        found = self.settings.get("code") or self.settings.get("reward")
        return Code.model_validate(found) if isinstance(found, dict) else None

    @property
    def made_from(self) -> list[str]:
        trained = self.model and self.model.weights.step
        return [*self.inputs.values(), *([trained] if trained else [])]

    @property
    def needs(self) -> list[str]:
        """The keys of the steps that must finish first."""
        return [*self.made_from, *self.after]


class Job(BaseModel):
    """Steps that run one after another. They load the same model, or none."""

    format: int = FORMAT
    name: str
    steps: list[Step]
    pods: int = 1
    """Replicas of a model that share each step's rows, or the nodes of one training run."""
    pool: str = ""
    """Whose GPUs it takes."""
    created: int = 0
    """In nanoseconds."""
    site: str = ""
    """A hash of the settings that it was started under."""
    setbacks: dict[Cause, int] = {}
    """How often its steps have run out of memory, or stalled. Each time doubles that limit."""

    @property
    def is_gang(self) -> bool:
        """Its pods work only together."""
        return self.pods > 1 and self.steps[0].kind == "training"

    @property
    def gpus(self) -> int:
        return self.steps[0].gpus * (1 if self.is_gang else self.pods)

    @property
    def model(self) -> Model | None:
        return self.steps[0].model


class Summary(BaseModel):
    """What a stage says about its output."""

    rows: int
    dropped: dict[str, int] = {}
    """Rows that were left out or could not be processed, by reason."""
    metrics: dict[str, float] = {}
    warning: str = ""
    """What a user should know before trusting it, as the rest of a sentence that starts with the step's name."""

    @property
    def remarks(self) -> list[str]:
        count, reasons = sum(self.dropped.values()), ", ".join(f"{why}: {n}" for why, n in self.dropped.items())
        left_out = f"left out {count} of {self.rows + count} ({reasons})" if count else ""
        return [remark for remark in (left_out, self.warning) if remark]


class Manifest(BaseModel):
    """A finished step's completion record."""

    format: int = FORMAT
    step: Step
    summary: Summary
    libraries: dict[str, str]
    hardware: dict[str, str]
    finished: float
    seconds: float
    gpu_seconds: float | None = None
    """Of all its rows, at the pace of its last attempt and without the model's start. A CPU counts as one GPU."""
    held_gpu_seconds: float = 0
    """What all its attempts really took."""
