"""Decides which steps to start next. Pure: `plan` and `render` simulate it, and both runtimes follow it."""

import re
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from itertools import count

from mbt_runner.cost import start_hours
from mbt_stages.settings import digest
from mbt_stages.work import Failure, Job, Step

MAX_ATTEMPTS = 3
_INSTANT = 1e-6
_WORK_PER_START = 10
"""A replica is added only if it gets this many times as much work as its start costs."""
_SHORT_HOURS = 1
"""A Job that would take longer than this on the free GPUs waits for all that it can use."""


def given_up(failures: Mapping[str, Mapping[str, Failure]]) -> dict[str, str]:
    """Why each step that will not be tried again failed."""
    return {
        key: max(attempts.values(), key=lambda failure: failure.permanent).message
        for key, attempts in failures.items()
        if len(attempts) >= MAX_ATTEMPTS or any(failure.permanent for failure in attempts.values())
    }


def downstream(steps: Iterable[Step], keys: Iterable[str]) -> set[str]:
    """The keys, and those of all steps that need them. Steps come after their inputs, here and below."""
    reached = set(keys)
    for step in steps:
        if not reached.isdisjoint(step.needs):
            reached.add(step.key)
    return reached


def by_key(experiments: Iterable[Iterable[Step]]) -> dict[str, Step]:
    """A shared step is as the latest experiment describes it, so that more GPUs or a smaller micro-batch apply."""
    return {step.key: step for steps in experiments for step in steps}


def _sharing(step: Step) -> Hashable:
    """Steps for which this is equal can share a Job."""
    if step.kind == "training":
        return step.key
    model = step.model
    return model and (step.kind, digest(model), model.engine, model.engine_options, step.gpus)


def _chain_hours(steps: Sequence[Step]) -> dict[str, float]:
    """The GPU-hours on the costliest path from each step to the end."""
    after = dict.fromkeys((step.key for step in steps), 0.0)
    chains = {}
    for step in reversed(steps):
        chains[step.key] = step.gpu_hours + after[step.key] + _INSTANT
        for need in step.needs:
            if need in after:
                after[need] = max(after[need], chains[step.key])
    return chains


def _is_gathering(steps: Sequence[Step], ready: Set[str], group: Set[str]) -> bool:
    """Whether more of a group's steps will become ready without its Job."""
    behind = downstream(steps, group & ready)
    return any(step.key in group and step.key not in behind for step in steps)


def next_jobs(
    experiments: Sequence[Sequence[Step]],
    finished: Set[str],
    running: Set[str],
    failed: Set[str],
    free_gpus: int,
    budget: int,
) -> list[Job]:
    """The Jobs to start now, not yet named, costliest remaining chain first. Experiments are oldest first."""
    latest = by_key(experiments)
    groups: dict[Hashable, dict[str, Step]] = {}
    urgent: set[Hashable] = set()
    priority: dict[str, float] = {}
    for steps in experiments:
        unfinished = [latest[step.key] for step in steps if step.key not in finished]
        dead = downstream(unfinished, failed - finished)
        pending = [step for step in unfinished if step.key not in dead and step.key not in running]
        ready = {step.key for step in pending if all(need in finished for need in step.needs)}
        for key, hours in _chain_hours(pending).items():
            priority[key] = max(priority.get(key, 0), hours)
        own: dict[Hashable, list[Step]] = {}
        for step in pending:
            if step.key in ready or step.gathers:
                own.setdefault(_sharing(step), []).append(step)
        for sharing, members in own.items():
            if now := {step.key: step for step in members if step.key in ready}:
                groups.setdefault(sharing, {}).update(now)
                patient = all(step.gathers for step in now.values())
                if not (patient and _is_gathering(pending, ready, {step.key for step in members})):
                    urgent.add(sharing)
    # Two models can each be waiting for the other's steps. With nothing else under way, neither waits.
    chosen = [list(group.values()) for sharing, group in groups.items() if sharing in urgent or not (urgent or running)]
    jobs = []
    for steps in sorted(chosen, key=lambda steps: -max(priority[step.key] for step in steps)):
        if replicas := _replicas(steps, free_gpus, budget):
            jobs.append(Job(name="", steps=sorted(steps, key=lambda step: -priority[step.key]), replicas=replicas))
            free_gpus -= jobs[-1].gpus
        elif steps[0].gpus <= budget:  # what is behind it waits too, or small Jobs would keep its GPUs busy for ever
            free_gpus = 0
    return jobs


def _replicas(steps: list[Step], free_gpus: int, budget: int) -> int:
    """As many as are worth their start, or none if the Job should wait for more GPUs."""
    first, hours = steps[0], sum(step.gpu_hours for step in steps)
    if not first.gpus:
        return 1
    worthwhile = max(int(hours / (first.gpus * _WORK_PER_START * start_hours(first))), 1)
    wanted = min(worthwhile, budget // first.gpus, *(step.most_replicas for step in steps))
    free = max(free_gpus, 0) // first.gpus
    if free < wanted and hours > _SHORT_HOURS * free * first.gpus:
        return 0
    return min(wanted, free)


def name_job(job: Job, prefix: str, is_spent: Callable[[str], bool] = lambda _: False) -> Job:
    """The name hashes the steps and the attempt, so creating a Job twice is harmless."""
    readable = re.sub(r"[^a-z0-9]+", "-", f"{prefix[:16]}-{job.steps[0].name}".lower())[:44].strip("-")
    keys = sorted(step.key for step in job.steps)
    names = (f"{readable}-{digest(prefix, keys, attempt)[:10]}" for attempt in count())
    return job.model_copy(update={"name": next(name for name in names if not is_spent(name))})


def simulate(experiments: Sequence[Sequence[Step]], finished: Set[str], prefix: str) -> list[Job]:
    """The Jobs of an undisturbed run, with GPUs for all. A budget delays Jobs, narrows some, and splits others."""
    done, jobs = set(finished), []
    while wave := next_jobs(experiments, done, set(), set(), sys.maxsize, sys.maxsize):
        jobs += [name_job(job, prefix) for job in wave]
        done.update(step.key for job in wave for step in job.steps)
    return jobs
