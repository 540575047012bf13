"""The real scheduler on the paper's specs. Time is simulated with `plan`'s estimates, so these are no measurements."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figure import Figure
from mbt_runner.capacity import Capacity
from mbt_runner.compiler import compile_spec
from mbt_runner.cost import start_hours
from mbt_runner.estimate import History, estimates
from mbt_runner.plan import make_plan
from mbt_runner.schedule import next_jobs
from mbt_runner.sources import Sources
from mbt_runner.spec.load import load_spec
from mbt_stages.work import Job, Step
from support import SPECS


def timeline(steps: list[Step], hours: dict[str, float], budget: int) -> list[tuple[float, float, Job]]:
    """When each Job starts and ends. Replicas share a step's GPU-hours evenly."""
    now, ends, spans = 0.0, dict[str, float](), list[tuple[float, float, Job]]()
    while True:
        finished = {key for key, end in ends.items() if end <= now}
        free = budget - sum(job.gpus for _, end, job in spans if end > now)
        for job in next_jobs([steps], finished, ends.keys() - finished, set(), free, budget):
            end = now + start_hours(job.steps[0])
            for step in job.steps:
                ends[step.key] = end = end + (hours[step.key] / job.gpus if job.gpus else 1 / 120)
            spans.append((now, end, job))
        if not (coming := [end for end in ends.values() if end > now]):
            return spans
        now = min(coming)


def schedule(folder: Path, large: bool) -> Iterator[Figure]:
    others = [("table1", 48), ("table1-released", 80), ("all", 80)]
    for spec, memory in [("table1", 80), *(others if large else [])]:
        loaded, capacity = load_spec(SPECS / f"{spec}.yaml", []), Capacity(gpus=8, per_node=8, memory_gib=memory)
        experiment = compile_spec(loaded, loaded.cells, Sources(None), capacity)
        steps, total = experiment.wanted_steps(), make_plan([experiment], [], History(), "").estimated_gpu_hours
        spans = timeline(steps, {key: found.gpu_hours for key, found in estimates(steps, History()).items()}, 8)
        took = max(end for _, end, _ in spans)
        detail = (
            f"simulated {took:.1f} h for an estimated {total:.0f} GPU-hours, {took / (total / 8):.2f} times the least"
        )
        yield Figure(f"{spec} on 8 GPUs of {memory} GB", total / 8 / took, 1 / 1.1, detail)
        if (spec, memory) == ("table1", 80):
            yield from _starts([job for *_, job in spans if job.steps[0].kind == "inference"])


def _starts(jobs: list[Job]) -> Iterator[Figure]:
    """Against one start for each step."""
    starts = Counter(job.model.weights.name for job in jobs if job.model)
    steps = Counter(job.model.weights.name for job in jobs if job.model for _ in job.steps)
    for role, name, allowed in (("Teacher", "openai/gpt-oss-120b", 2), ("Judge", "google/gemma-4-31B-it", 1)):
        count, each = starts.pop(name), steps.pop(name)
        yield Figure(f"{role} starts for table1", each / count, each / allowed, f"{count} against {each}")
    detail = f"{starts.total()} for {len(starts)} checkpoints, against {steps.total()}"
    yield Figure("Student starts for table1", steps.total() / starts.total(), steps.total() / len(starts), detail)
