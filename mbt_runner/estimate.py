"""Estimates GPU-hours: at the pace of a like step that this store has finished, or else by the cost model."""

from collections.abc import Hashable, Iterable
from typing import Literal, NamedTuple

from pydantic import BaseModel

from mbt_runner import cost
from mbt_stages.settings import digest
from mbt_stages.stages import check
from mbt_stages.stages.load import SOURCE_ROWS
from mbt_stages.work import Manifest, Step

_FILLS_A_GPU = 1000


class Pace(NamedTuple):
    on_gpu: bool
    units: int
    hours: float


class History(BaseModel):
    """What finished steps say about unfinished ones."""

    rows: dict[str, int] = {}
    """Of every finished step, by key."""
    datasets: dict[str, int] = {}
    """The rows of each dataset that has been loaded, before any sample."""
    paces: dict[str, Pace] = {}
    """By likeness. Of the largest finished step, on a GPU if there is one."""
    checked: set[str] = set()
    """The hashes of prompts that fit their models."""


class Estimate(BaseModel):
    gpu_hours: float
    basis: Literal["throughput", "model"]
    """`throughput` is that of a finished step."""
    measured_on: int | None = None
    """How many rows, or rollouts, that step had."""
    measured_on_gpu: bool | None = None
    modelled_gpu_hours: float

    @property
    def errs_high(self) -> bool:
        """A few rows leave most of a GPU idle, and the longest of them sets the pace."""
        return bool(self.measured_on_gpu and (self.measured_on or 0) < _FILLS_A_GPU)


def _dataset(step: Step) -> str:
    return digest([step.settings.get(name) for name in ("hub", "commit", "config", "split", "file", "blob")])


def _likenesses(step: Step) -> list[str]:
    """Closest first. A tuned model has the size of the one it started from, and stands for it."""
    assert step.model
    settings, model = step.settings, step.model
    work: list[Hashable] = [
        step.stage,
        model.weights.size,
        model.dtype,
        model.quantization,
        "drop" in settings.get("by", ()),
    ]
    prompt = digest(work, settings.get("conversation"))
    return [digest(prompt, step.name.removeprefix("smoke/")), prompt]


def history_of(manifests: Iterable[Manifest], before: History) -> History:
    history = before.model_copy(deep=True)
    for manifest in manifests:
        step, summary = manifest.step, manifest.summary
        history.rows[step.key] = summary.rows
        if step.stage == "check" and step.version == check.STAGE.version:
            history.checked.update(map(digest, check.Check.model_validate(step.settings).prompts))
        if SOURCE_ROWS in summary.metrics:
            history.datasets[_dataset(step)] = int(summary.metrics[SOURCE_ROWS])
        if manifest.gpu_seconds and (units := cost.units(step, summary.rows)):
            pace = Pace("gpu" in manifest.hardware, units, manifest.gpu_seconds / cost.HOUR)
            for likeness in _likenesses(step):
                history.paces[likeness] = max(history.paces.get(likeness, pace), pace)
    return history


def estimates(steps: Iterable[Step], history: History) -> dict[str, Estimate]:
    """For each step that takes GPUs. Steps come after their inputs."""
    rows, found = dict[str, int](), {}
    for step in steps:
        if step.key in history.rows:
            rows[step.key] = history.rows[step.key]
        elif (
            step.stage == "load"
            and step.settings["smoke"] != "sample"
            and (whole := history.datasets.get(_dataset(step)))
        ):
            rows[step.key] = min(whole, step.settings["limit"] or whole)
        else:
            rows[step.key] = step.rows if step.stage == "load" else min([rows[k] for k in step.inputs.values()] or [0])
        if not step.gpus:
            continue
        modelled = cost.gpu_hours(step, rows[step.key])
        if history.paces and (pace := next(filter(None, map(history.paces.get, _likenesses(step))), None)):
            found[step.key] = Estimate(
                gpu_hours=pace.hours * cost.units(step, rows[step.key]) / pace.units,
                basis="throughput",
                measured_on=pace.units,
                measured_on_gpu=pace.on_gpu,
                modelled_gpu_hours=modelled,
            )
        else:
            found[step.key] = Estimate(gpu_hours=modelled, basis="model", modelled_gpu_hours=modelled)
    return found
