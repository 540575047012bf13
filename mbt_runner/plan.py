"""What applying experiments would do: which steps are reused, why the others run, and in which Jobs."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel

from mbt_runner.capacity import Capacity
from mbt_runner.cost import start_hours
from mbt_runner.estimate import Estimate, History, estimates
from mbt_runner.experiment import Experiment
from mbt_runner.ready import by_key, downstream
from mbt_runner.schedule import simulate
from mbt_runner.sources import UNRESOLVED
from mbt_stages.settings import digest
from mbt_stages.stages import STAGES
from mbt_stages.work import Step


class PlannedCell(BaseModel):
    scale: str
    method: str
    seed: int


class PlannedStep(BaseModel):
    name: str
    stage: str
    key: str | None
    state: Literal["cached", "todo", "unknown"]
    reason: str
    estimate: Estimate | None = None
    """For a step that loads a model and is not cached."""


class PlannedJob(BaseModel):
    name: str
    model: str | None
    gpus: int
    steps: list[str]


class Plan(BaseModel):
    cells: list[PlannedCell]
    steps: list[PlannedStep]
    jobs: list[PlannedJob]
    estimated_gpu_hours: float
    """Of the steps, and of their Jobs' starts."""


_LONG = {"turns": "prompt", "phases": "phases", "blob": "file", "reward": "reward"}
"""Settings whose values are not shown."""


def unresolved(steps: list[Step]) -> set[str]:
    """Steps whose keys rest on a commit that is not known."""
    commits = {step.key: step.model.weights.commit if step.model else step.settings.get("commit") for step in steps}
    return downstream(steps, (key for key, commit in commits.items() if commit == UNRESOLVED))


def _changes(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new:
            yield from _changes(old.get(key), new[key], key)
    elif old != new:
        if name in _LONG:
            yield f"the {_LONG[name]} changed"
        else:
            yield f"{name}: {old} -> {new}"


def _why(step: Step, before: Step | None, steps: dict[str, Step]) -> str:
    if before is None or before.stage != step.stage:
        return "new"
    if before.key == step.key:
        return "not finished"
    if before.version != step.version:
        return f"the {step.stage} stage has a new version"
    settings = STAGES[step.stage].settings
    if digest(settings.model_validate(before.settings)) != digest(settings.model_validate(step.settings)):
        return ", ".join(dict.fromkeys(_changes(before.settings, step.settings, "")))
    changed = [steps[need].name for need in step.needs if need not in before.needs]
    return f"{', '.join(changed)} changed" if changed else "the model changed"


def make_plan(
    experiments: list[Experiment], earlier: list[Experiment], history: History, prefix: str, capacity: Capacity
) -> Plan:
    finished = history.rows.keys()
    plans = [experiment.wanted_steps() for experiment in experiments]
    steps = by_key(plans)
    before = {step.name: step for experiment in earlier for step in experiment.steps.values()}
    unknown = unresolved(list(steps.values()))

    costs = {key: found for key, found in estimates(steps.values(), history).items() if key not in finished}
    jobs = simulate(plans, finished, prefix, capacity.pools)

    def planned(step: Step) -> PlannedStep:
        made = partial(PlannedStep, name=step.name, stage=step.stage, estimate=costs.get(step.key))
        if step.key in unknown:
            return made(key=None, state="unknown", reason="not resolved")
        if step.key in finished:
            return made(key=step.key, state="cached", reason="")
        return made(key=step.key, state="todo", reason=_why(step, before.get(step.name), steps))

    cells = dict.fromkeys(cell.identity for experiment in experiments for cell in experiment.cells)
    return Plan(
        cells=[PlannedCell(scale=scale, method=method, seed=seed) for scale, method, seed in cells],
        steps=[planned(step) for step in steps.values()],
        jobs=[
            PlannedJob(
                name=job.name,
                model=job.model and job.model.weights.name,
                gpus=job.gpus,
                steps=[s.name for s in job.steps],
            )
            for job in jobs
        ],
        estimated_gpu_hours=sum(found.gpu_hours for found in costs.values())
        + sum(job.gpus * start_hours(job.steps[0]) for job in jobs),
    )
