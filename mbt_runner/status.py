"""What runs, what waits and why, and what failed and why."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel

from mbt_runner.capacity import Capacity
from mbt_runner.cost import HOUR
from mbt_runner.estimate import History, estimates
from mbt_runner.experiment import Experiment
from mbt_runner.live import Live
from mbt_runner.ready import MAX_ATTEMPTS, attempts_used, downstream, given_up, latest_of
from mbt_runner.tracker import unsent
from mbt_runner.usage import begun, count_of, seconds_left
from mbt_stages.progress import Failure
from mbt_stages.store import Store
from mbt_stages.work import Job, Step

STARTING = "starting"
StepState = Literal["finished", "running", "waiting", "failed", "blocked"]


class StepStatus(BaseModel):
    name: str
    stage: str
    key: str
    state: StepState
    detail: str = ""
    done: int = 0
    total: int = 0
    seconds_left: float | None = None
    gpu_hours: float = 0
    stuck: bool = False
    """Something outside the experiment holds it up, or its last attempt failed. `detail` says what."""


class Status(BaseModel):
    name: str
    state: Literal["finished", "running", "failed", "cancelled", "stopped"]
    """`stopped` has work left and nothing running it, as after Ctrl-C on a local run."""
    users: list[str]
    gpu_hours: float
    seconds_left: float | None = None
    in_mlflow: bool
    """MLflow has every finished step and cell."""
    fault: str
    """What is wrong with the scheduler or the store, if anything is."""
    steps: list[StepStatus]


class _Place(NamedTuple):
    job: Job
    is_running: bool
    note: str
    obstacle: str


def _places(store: Store, live: Live) -> dict[str, _Place]:
    """Of each step that is in a live Job."""
    found = {}
    for name, state in live.jobs.items():
        if state.phase == "leaving" or not (job := store.job(name)):
            continue
        pods = range(job.pods if state.phase != "pending" else 0)
        notes = {progress.key: progress.note for pod in pods if (progress := store.progress(name, pod))}
        obstacle = state.detail if state.phase in ("pending", "running") else ""
        for step in job.steps:
            note = notes.get(step.key, "queued in its Job" if notes else STARTING)
            found[step.key] = _Place(job, step.key in notes, note, obstacle)
    return found


def _retry(attempts: Mapping[str, Failure]) -> str:
    return f"Attempt {attempts_used(attempts) + 1} of {MAX_ATTEMPTS}, after: {latest_of(attempts).message}"


def status_of(
    store: Store,
    experiment: Experiment,
    users: list[str],
    live: Live,
    capacity: Capacity,
    history: Callable[[], History],
) -> Status:
    """`users` are those who want it to run."""
    finished, failures, steps = store.finished(), store.failures(), experiment.wanted_steps()
    failed = {key: message for key, message in given_up(failures).items() if key not in finished}
    blocked, places = downstream(steps, failed), _places(store, live)
    tallies = begun(store, experiment.steps.keys() - finished)
    attended = bool(users) and experiment.name in live.experiments

    def names(keys: list[str]) -> str:
        return ", ".join(experiment.steps[key].name for key in dict.fromkeys(keys))

    def why_waiting(step: Step) -> str:
        if missing := [need for need in step.needs if need not in finished]:
            return f"needs {names(missing)}"
        if attended and step.endpoint and step.kind == "inference":
            return "for its turn at the endpoint"
        if not attended or not step.gpus:
            return "ready"
        turn = f"for its turn in the budget of {capacity.budget} GPUs" if capacity.gpu_pools else "for its turn"
        return f"for other steps on its model, or {turn}" if step.gathers else turn

    def describe(step: Step) -> StepStatus:
        row = StepStatus(name=step.name, stage=step.stage, key=step.key, state="waiting")
        if step.key in finished:
            row.state, manifest = (
                "finished",
                store.manifest(step.key) if step.gpus or step.stage in ("select", "custom") else None,
            )
            row.gpu_hours = manifest.held_gpu_seconds / HOUR if manifest else 0
            if manifest and step.kind in ("plain", "training"):
                row.detail = ", and ".join(manifest.summary.remarks)
            return row
        row.gpu_hours = sum(tally.gpu_seconds for tally in tallies.get(step.key, [])) / HOUR
        if step.key in failed:
            row.state, row.detail = "failed", failed[step.key]
        elif step.key in blocked:
            row.state, row.detail = "blocked", f"needs {names([need for need in step.needs if need in blocked])}"
        else:
            place = places.get(step.key)
            trouble = [
                place.obstacle if place else capacity.misfit(step),
                step.key in failures and _retry(failures[step.key]),
            ]
            row.detail = " ".join(part for part in trouble if part)
            row.stuck = bool(row.detail)
            if place and place.is_running:
                count = count_of(tallies.get(step.key, []), place.job.name)
                row.state, row.done, row.total, row.seconds_left = (
                    "running",
                    count.done,
                    count.total,
                    count.seconds_left,
                )
            if not row.detail and not row.total:
                row.detail = place.note if place else why_waiting(step)
        return row

    rows = list(map(describe, steps))
    status = Status(
        name=experiment.name,
        state="failed" if any(row.state == "failed" for row in rows) else "finished",
        users=users,
        gpu_hours=sum(row.gpu_hours for row in rows),
        in_mlflow=not unsent(store, experiment, finished),
        fault=live.fault,
        steps=rows,
    )
    if left := [step for step, row in zip(steps, rows, strict=True) if row.state in ("running", "waiting")]:
        status.state = "running" if attended else "stopped" if users else "cancelled"
    if status.state == "running" and capacity.gpu_pools:  # the estimates are for GPUs
        counts = {key: count_of(found) for key, found in tallies.items()}
        widths = {key: place.job.gpus for key, place in places.items() if place.is_running}
        jobs = {place.job.name: place.job for place in places.values()}.values()
        others = sum(job.gpus for job in jobs if not any(step.key in experiment.steps for step in job.steps))
        gpus = max(capacity.budget - others, capacity.budget / 2 if others else 0)
        status.seconds_left = seconds_left(left, estimates(steps, history()), counts, widths, gpus)
    return status
