"""Which steps can start now, and which of them belong in one Job. Pure."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from mbt_stages.progress import Failure
from mbt_stages.settings import digest
from mbt_stages.work import Step

Failures = Mapping[str, Mapping[str, Failure]]
"""By step key, then by Job name."""
MAX_ATTEMPTS = 3
_REST_SECONDS = (60, 900)
_INSTANT = 1e-6


@dataclass
class Group:
    """Ready steps that can share a Job."""

    steps: list[Step] = field(default_factory=list)
    """Costliest remaining chain first."""
    wanted_by: set[int] = field(default_factory=set)
    """Experiments, by their places."""


def attempts_used(failures: Mapping[str, Failure]) -> int:
    return sum(failure.cause != "node" for failure in failures.values())


def latest_of(failures: Mapping[str, Failure]) -> Failure:
    return max(failures.values(), key=lambda failure: (failure.permanent, failure.time))


def given_up(failures: Failures) -> dict[str, str]:
    """Why each step that will not be tried again failed."""
    return {
        key: latest_of(own).message
        for key, own in failures.items()
        if attempts_used(own) >= MAX_ATTEMPTS or latest_of(own).permanent
    }


def resting(failures: Failures, steps: Mapping[str, Step], now: float) -> set[str]:
    """Steps that the hub, an endpoint or a node has failed lately. An attempt at once would meet the same fault."""

    def rest(key: str) -> float:
        if latest_of(failures[key]).cause == "node":
            return _REST_SECONDS[0]
        is_remote = steps[key].settings.get("hub") or steps[key].endpoint
        return _REST_SECONDS[attempts_used(failures[key]) - 1] if is_remote else 0

    retried = failures.keys() & steps.keys() - given_up(failures).keys()
    return {key for key in retried if max(now - latest_of(failures[key]).time, 0) < rest(key)}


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
    if step.kind in ("training", "preparation"):
        return step.key
    model = step.model
    if step.code or model is None:  # a user's code is kept from Jobs that are given the hub's token
        return step.code.blob if step.code else None
    served = model.endpoint and model.endpoint.model_dump_json()
    return step.kind, digest(model), model.engine, model.engine_options, step.gpus, served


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


def ready_groups(
    experiments: Sequence[Sequence[Step]], finished: Set[str], running: Set[str], failed: Set[str]
) -> list[Group]:
    """Costliest remaining chain first. Experiments are oldest first."""
    latest = by_key(experiments)
    members: dict[Hashable, dict[str, None]] = {}
    wanted_by: dict[Hashable, set[int]] = {}
    urgent: set[Hashable] = set()
    priority: dict[str, float] = {}
    for place, steps in enumerate(experiments):
        # By its own description of a step, so that one experiment's failed check holds up no other.
        unfinished = [step for step in steps if step.key not in finished]
        dead = downstream(unfinished, failed - finished)
        pending = [step for step in unfinished if step.key not in dead and step.key not in running]
        ready = {step.key for step in pending if all(need in finished for need in step.needs)}
        for key, hours in _chain_hours(pending).items():
            priority[key] = max(priority.get(key, 0), hours)
        own: dict[Hashable, list[Step]] = {}
        for step in pending:
            if step.key in ready or step.gathers:
                own.setdefault(_sharing(latest[step.key]), []).append(step)
        for sharing, alike in own.items():
            if now := [step for step in alike if step.key in ready]:
                members.setdefault(sharing, {}).update(dict.fromkeys(step.key for step in now))
                wanted_by.setdefault(sharing, set()).add(place)
                patient = all(step.gathers for step in now)
                if not (patient and _is_gathering(pending, ready, {step.key for step in alike})):
                    urgent.add(sharing)
    groups = [
        Group([latest[key] for key in sorted(keys, key=lambda key: -priority[key])], wanted_by[sharing])
        for sharing, keys in members.items()
        # Two models can each be waiting for the other's steps. With nothing else under way, neither waits.
        if sharing in urgent or not (urgent or running)
    ]
    return sorted(groups, key=lambda group: -priority[group.steps[0].key])
