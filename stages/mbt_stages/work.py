"""The records that pass between the scheduler and a container."""

from typing import Any, Literal

from pydantic import BaseModel

from mbt_stages.errors import UserError
from mbt_stages.model import Key, Model

FORMAT = 1
"""The version of the store's layout and of these records."""

Kind = Literal["plain", "inference", "pruning", "training"]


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
    gpus: int = 0
    """For training, or for one replica of a model that generates."""
    most_replicas: int = 1
    rows: int = 0
    """How many it is expected to have."""
    gpu_hours: float = 0
    """By the cost model. The scheduler orders and widens Jobs by it."""
    gathers: bool = False
    """Its model is costly to start, so it waits for other steps that could share the Job."""

    @property
    def needs(self) -> list[str]:
        """The keys of the steps that must finish first."""
        trained = self.model and self.model.weights.step
        return [*self.inputs.values(), *([trained] if trained else [])]


class Job(BaseModel):
    """Steps that run one after another in one container. They load the same model, or none."""

    format: int = FORMAT
    name: str
    steps: list[Step]
    replicas: int = 1
    """Copies of the model, which share each step's rows."""

    @property
    def gpus(self) -> int:
        return self.steps[0].gpus * self.replicas

    @property
    def model(self) -> Model | None:
        return self.steps[0].model


class Progress(BaseModel):
    """What a Job is doing now."""

    key: str
    done: int = 0
    total: int = 0
    note: str = ""
    interrupted: bool = False


class Failure(BaseModel):
    message: str
    permanent: bool

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, UserError):
            return cls(message=str(error), permanent=True)
        return cls(message=f"{type(error).__name__}: {error}".strip(), permanent=False)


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
