"""What runs, what waits and why, and what failed and why."""

from typing import Literal

from pydantic import BaseModel

from mbt_runner.experiment import Experiment
from mbt_runner.runner import read_live
from mbt_runner.schedule import downstream, given_up
from mbt_runner.tracker import unsent
from mbt_stages.store import Store
from mbt_stages.work import Progress, Step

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
    stuck: bool = False
    """The cluster cannot start its Job, for the reason in `detail`."""


class Status(BaseModel):
    name: str
    state: Literal["finished", "running", "failed", "cancelled", "stopped"]
    """`stopped` has work left and nothing running it, as after Ctrl-C on a local run."""
    in_mlflow: bool
    """MLflow has every finished step and cell."""
    fault: str
    """What is wrong with the controller, if anything is."""
    steps: list[StepStatus]


def _in_jobs(store: Store, jobs: dict[str, str]) -> dict[str, Progress | str]:
    """For each step in a live Job, its progress, or why it has not begun."""
    found: dict[str, Progress | str] = {}
    for name, obstacle in jobs.items():
        job, progress = store.job(name), store.progress(name)
        for step in job.steps if job else ():
            if progress:
                found[step.key] = progress if progress.key == step.key else "queued in its Job"
            else:
                found[step.key] = obstacle or STARTING
    return found


def status_of(store: Store, experiment: Experiment, cancelled: bool) -> Status:
    live, finished = read_live(store), store.finished()
    steps = experiment.wanted_steps()
    failed = {key: message for key, message in given_up(store.failures()).items() if key not in finished}
    blocked, in_jobs = downstream(steps, failed), _in_jobs(store, live.jobs)
    attended = experiment.name in live.experiments and not cancelled

    def describe(step: Step) -> tuple[StepState, str]:
        if step.key in finished:
            manifest = store.manifest(step.key) if step.stage == "select" or step.kind == "training" else None
            return "finished", ", and ".join(manifest.summary.remarks) if manifest else ""
        if step.key in failed:
            return "failed", failed[step.key]
        if step.key in blocked:
            return "blocked", f"needs {next(experiment.steps[need].name for need in step.needs if need in blocked)}"
        if place := in_jobs.get(step.key):
            return ("running", place.note) if isinstance(place, Progress) else ("waiting", place)
        if missing := [experiment.steps[need].name for need in step.needs if need not in finished]:
            return "waiting", f"needs {', '.join(missing)}"
        if not attended:
            return "waiting", "ready"
        return "waiting", "for other steps on its model, or for its turn" if step.gathers else "for its turn"

    rows = []
    for step in steps:
        state, detail = describe(step)
        rows.append(StepStatus(name=step.name, stage=step.stage, key=step.key, state=state, detail=detail))
        rows[-1].stuck = state == "waiting" and detail in live.jobs.values()
        if state == "running" and isinstance(progress := in_jobs[step.key], Progress):
            rows[-1].done, rows[-1].total = progress.done, progress.total
    states = {row.state for row in rows}
    status = Status(
        name=experiment.name,
        state="finished",
        in_mlflow=not unsent(store, experiment, finished),
        fault=live.fault,
        steps=rows,
    )
    if states & {"running", "waiting"}:
        status.state = "cancelled" if cancelled else "running" if attended else "stopped"
    elif "failed" in states:
        status.state = "failed"
    return status
