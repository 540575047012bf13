"""The real scheduler on the paper's specs. Time is simulated with `plan`'s estimates, so these are no measurements."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figure import Figure
from mbt_k8s.site import Pool
from mbt_runner.capacity import Capacity
from mbt_runner.compiler import compile_spec
from mbt_runner.cost import start_hours
from mbt_runner.estimate import History, estimates
from mbt_runner.plan import make_plan
from mbt_runner.schedule import Situation, next_jobs, worth_resizing
from mbt_runner.sources import Sources
from mbt_runner.spec.load import load_spec
from mbt_stages.work import Job, Step
from support import SPECS


def timeline(steps: list[Step], hours: dict[str, float], pools: list[Pool]) -> tuple[float, list[Job]]:
    """How long the run takes, and its Jobs. Replicas share a step's GPU-hours evenly."""
    now, done, started = 0.0, dict.fromkeys(hours, 0.0), list[Job]()
    finished, running = set[str](), list[tuple[float, Job]]()  # each with the time at which its model has loaded

    def current(job: Job) -> Step:
        return next(step for step in job.steps if step.key not in finished)

    def takes(job: Job) -> float:
        return hours[current(job).key] / job.gpus if job.gpus else 1 / 120

    while True:
        situation = Situation([steps], pools, finished, running=[job for _, job in running], done=done)
        if starting := next_jobs(situation):
            running += [(now + start_hours(job.steps[0]), job) for job in starting]
            started += starting
        elif resized := worth_resizing(situation):
            running = [(loaded, job) for loaded, job in running if job is not resized[0]]
            continue
        if not running:
            return now, started
        until = min(max(at, now) + takes(job) * (1 - done.get(current(job).key, 0)) for at, job in running)
        for loaded, job in running:
            key = current(job).key
            done[key] = done.get(key, 0) + max(until - max(loaded, now), 0) / takes(job)
            finished |= {key} if done[key] > 1 - 1e-9 else set()
        now, running = until, [(at, job) for at, job in running if any(s.key not in finished for s in job.steps)]


def schedule(folder: Path, large: bool) -> Iterator[Figure]:
    others = [("table1", 48), ("table1-released", 80), ("all", 80)]
    for spec, memory in [("table1", 80), *(others if large else [])]:
        loaded, capacity = load_spec(SPECS / f"{spec}.yaml", []), Capacity.alike(8, memory)
        experiment = compile_spec(loaded, loaded.cells, Sources(None), capacity)
        steps, total = (
            experiment.wanted_steps(),
            make_plan([experiment], [], History(), "", capacity).estimated_gpu_hours,
        )
        hours = {key: found.gpu_hours for key, found in estimates(steps, History()).items()}
        took, jobs = timeline(steps, hours, capacity.pools)
        detail = (
            f"simulated {took:.1f} h for an estimated {total:.0f} GPU-hours, {took / (total / 8):.2f} times the least"
        )
        yield Figure(f"{spec} on 8 GPUs of {memory} GB", total / 8 / took, 1 / 1.1, detail)
        if (spec, memory) == ("table1", 80):
            yield from _starts([job for job in jobs if job.steps[0].kind == "inference"])


def _starts(jobs: list[Job]) -> Iterator[Figure]:
    """Against one start for each step."""
    starts = Counter(job.model.weights.name for job in jobs if job.model)
    steps = Counter(job.model.weights.name for job in jobs if job.model for _ in job.steps)
    for role, name, allowed in (("Teacher", "openai/gpt-oss-120b", 2), ("Judge", "google/gemma-4-31B-it", 1)):
        count, each = starts.pop(name), steps.pop(name)
        yield Figure(f"{role} starts for table1", each / count, each / allowed, f"{count} against {each}")
    detail = f"{starts.total()} for {len(starts)} checkpoints, against {steps.total()}"
    yield Figure("Student starts for table1", steps.total() / starts.total(), steps.total() / len(starts), detail)
