"""Decides which steps to start next. Pure: `plan` and `render` simulate it, and both runtimes follow it."""

import re
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from itertools import count

from mbt_stages.settings import digest
from mbt_stages.work import Failure, Job, Step

MAX_ATTEMPTS = 3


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


def _chain_lengths(steps: Sequence[Step]) -> dict[str, int]:
    """How many steps lie on the longest path from each to the end."""
    lengths = {step.key: 1 for step in steps}
    for step in reversed(steps):
        for need in step.needs:
            if need in lengths:
                lengths[need] = max(lengths[need], lengths[step.key] + 1)
    return lengths


def _is_gathering(steps: Sequence[Step], ready: Set[str], group: Set[str]) -> bool:
    """Whether more of a group's steps will become ready without its Job."""
    behind = downstream(steps, group & ready)
    return any(step.key in group and step.key not in behind for step in steps)


def next_jobs(
    experiments: Sequence[Sequence[Step]], finished: Set[str], running: Set[str], failed: Set[str], free_gpus: int
) -> list[list[Step]]:
    """The steps of each Job to start now, longest remaining chain first. Experiments are oldest first."""
    latest = by_key(experiments)
    groups: dict[Hashable, dict[str, Step]] = {}
    urgent: set[Hashable] = set()
    priority: dict[str, int] = {}
    for steps in experiments:
        unfinished = [latest[step.key] for step in steps if step.key not in finished]
        dead = downstream(unfinished, failed - finished)
        pending = [step for step in unfinished if step.key not in dead and step.key not in running]
        ready = {step.key for step in pending if all(need in finished for need in step.needs)}
        for key, length in _chain_lengths(pending).items():
            priority[key] = max(priority.get(key, 0), length)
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
        if steps[0].gpus <= free_gpus:
            free_gpus -= steps[0].gpus
            jobs.append(sorted(steps, key=lambda step: -priority[step.key]))
    return jobs


def name_job(steps: list[Step], prefix: str, is_spent: Callable[[str], bool] = lambda _: False) -> Job:
    """The name hashes the steps and the attempt, so creating a Job twice is harmless."""
    readable = re.sub(r"[^a-z0-9]+", "-", f"{prefix[:16]}-{steps[0].name}".lower())[:44].strip("-")
    keys = sorted(step.key for step in steps)
    names = (f"{readable}-{digest(prefix, keys, attempt)[:10]}" for attempt in count())
    return Job(name=next(name for name in names if not is_spent(name)), steps=steps)


def simulate(experiments: Sequence[Sequence[Step]], finished: Set[str], prefix: str) -> list[Job]:
    """The Jobs of an undisturbed run, with GPUs for all. A budget delays Jobs, and may split those with no model."""
    done, jobs = set(finished), []
    while wave := next_jobs(experiments, done, set(), set(), sys.maxsize):
        jobs += [name_job(steps, prefix) for steps in wave]
        done.update(step.key for steps in wave for step in steps)
    return jobs
