"""Shares the GPUs among ready steps. Pure: `plan` and `render` simulate it, and both runtimes follow it."""

import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import count

from mbt_k8s.site import Pool
from mbt_runner.capacity import holds
from mbt_runner.cost import start_hours
from mbt_runner.ready import Group, ready_groups
from mbt_stages.settings import digest
from mbt_stages.work import Job, Step

_WORK_PER_START = 10
"""A replica is added only if it gets this many times as much work as its start costs."""
_SHORT_HOURS = 1
"""A Job with less than this to go is not worth waiting for more GPUs, nor stopping for another number of them."""
_WIDER = 1.5


@dataclass(frozen=True)
class Situation:
    experiments: Sequence[Sequence[Step]]
    """Oldest first."""
    pools: Sequence[Pool]
    finished: Set[str] = frozenset()
    failed: Set[str] = frozenset()
    running: Sequence[Job] = ()
    leaving: Sequence[Job] = ()
    """They have been stopped, and still hold their GPUs."""
    done: Mapping[str, float] = field(default_factory=dict)
    """The share of an unfinished step that is behind it."""
    stuck: Set[str] = frozenset()
    """The names of Jobs that something holds up, so that nobody can count on their end."""
    turns: Mapping[str, float] = field(default_factory=dict)
    """When steps were last given GPUs."""

    def open_steps(self, steps: Sequence[Step]) -> list[Step]:
        return [step for step in steps if step.key not in self.finished]

    def gpu_hours(self, steps: Sequence[Step]) -> float:
        return sum(step.gpu_hours * (1 - self.done.get(step.key, 0)) for step in self.open_steps(steps))

    def hours(self, job: Job) -> float:
        return self.gpu_hours(job.steps) / job.gpus


@dataclass
class _Room:
    """One pool, as Jobs are added to it."""

    pool: Pool
    taken: list[tuple[float, int]]
    """For how many hours, and how many GPUs."""
    reserved_in: float = math.inf
    """When a Job that waits should start. Others may go first only if they end by then, or it would wait for ever."""

    @property
    def free(self) -> int:
        return self.pool.budget - sum(gpus for _, gpus in self.taken)

    def hours_until(self, gpus: int) -> float:
        short, wait = gpus - self.free, 0.0
        for hours, held in sorted(self.taken):
            if short > 0:
                short, wait = short - held, hours
        return wait


def _worthwhile(steps: list[Step], hours: float) -> int:
    """Replicas, if there were GPUs for all."""
    first = steps[0]
    by_work = max(int(hours / (first.gpus * _WORK_PER_START * start_hours(first))), 1)
    return min((step.replicas for step in steps if step.replicas), default=by_work)


def _pods(step: Step, replicas: int, pool: Pool) -> int:
    if step.kind != "training":
        return replicas
    return next(pods for pods in count(1) if step.gpus % pods == 0 and step.gpus // pods <= pool.per_node)


def _place(group: Group, rooms: list[_Room], hours: float, allowance: float) -> tuple[_Room, int] | None:
    """Where a Job starts, and with how many replicas. One that must wait reserves the pool that frees up first."""
    first, starts, waits = group.steps[0], [], []
    for room in rooms:
        if not all(holds(room.pool, step) for step in group.steps):
            continue
        most = max(int(min(allowance, room.pool.budget) // first.gpus), 1)
        wanted = min(_worthwhile(group.steps, hours), most)
        now = min(wanted, room.free // first.gpus)
        takes = start_hours(first) + hours / (now * first.gpus) if now > 0 else math.inf
        wait = room.hours_until(wanted * first.gpus)
        if now > 0 and takes <= room.reserved_in and (now == wanted or takes < _SHORT_HOURS or wait > _SHORT_HOURS):
            starts.append((room, now))
        else:
            waits.append((room, wait))
    if waits and not starts:
        room, wait = min(waits, key=lambda found: found[1])
        room.reserved_in = min(room.reserved_in, wait)
    return max(starts, key=lambda found: found[1], default=None)


def _without_gpus(groups: list[Group], now: Situation) -> list[Job]:
    """One Job at a time asks a model at an endpoint, so that its `concurrency` holds for the whole lab."""

    def served(step: Step) -> tuple[str, str] | None:
        return (step.endpoint.url, step.endpoint.model) if step.endpoint and step.kind == "inference" else None

    jobs, busy = [], {served(step) for job in now.running for step in now.open_steps(job.steps)}
    for group in groups:
        if not (first := group.steps[0]).gpus and not (served(first) and served(first) in busy):
            jobs.append(Job(name="", steps=group.steps))
            busy.add(served(first))
    return jobs


def next_jobs(now: Situation) -> list[Job]:
    """The Jobs to start, not yet named. The experiment with the fewest GPUs chooses first, or the longest unserved."""
    running = {step.key for job in now.running for step in now.open_steps(job.steps)}
    groups = ready_groups(now.experiments, now.finished, running, now.failed)
    jobs = _without_gpus(groups, now)
    if not (groups := [group for group in groups if group.steps[0].gpus]):
        return jobs
    spans = [(job, math.inf if job.name in now.stuck else now.hours(job)) for job in now.running if job.gpus]
    spans += [(job, 0) for job in now.leaving]
    rooms = [_Room(pool, [(hours, job.gpus) for job, hours in spans if job.pool == pool.name]) for pool in now.pools]
    held = {place: 0.0 for group in groups for place in group.wanted_by}
    keys = [{step.key for step in steps} & running for steps in now.experiments]

    turn = {place: max(now.turns.get(step.key, 0) for step in now.experiments[place]) for place in held}

    def claim(group: Group) -> tuple[float, float]:
        return min((held[place], turn[place]) for place in group.wanted_by)

    def charge(places: Set[int], gpus: int) -> None:
        held.update({place: held.get(place, 0) + gpus / len(places) for place in places if gpus})

    for job in now.running:
        charge({place for place, own in enumerate(keys) if any(step.key in own for step in job.steps)}, job.gpus)
    share, placed = sum(pool.budget for pool in now.pools) / len(held), []
    while groups:
        group = groups.pop(min(range(len(groups)), key=lambda at: claim(groups[at])))
        allowance = sum(share - held[place] for place in group.wanted_by) if len(held) > 1 else math.inf
        hours, first = now.gpu_hours(group.steps), group.steps[0]
        if found := _place(group, rooms, hours, allowance):
            room, replicas = found
            job = Job(name="", steps=group.steps, pods=_pods(first, replicas, room.pool), pool=room.pool.name)
            room.taken.append((start_hours(first) + hours / job.gpus, job.gpus))
            charge(group.wanted_by, job.gpus)
            placed.append((job, room, _worthwhile(group.steps, hours) - replicas))
    for job, room, more in placed:  # what no other experiment asks for is not left idle
        if room.reserved_in == math.inf and (more := min(more, room.free // job.steps[0].gpus)) > 0:
            job.pods += more
            room.taken.append((0, more * job.steps[0].gpus))
    return [job for job, *_ in placed] + jobs


def worth_resizing(now: Situation) -> list[Job]:
    """Long Jobs that, if stopped, would come back much wider, or narrower to let another experiment in."""
    found = []
    for job in now.running:
        if now.leaving or not job.gpus or job.steps[0].kind != "inference" or now.hours(job) < _SHORT_HOURS:
            continue
        after = next_jobs(replace(now, running=[other for other in now.running if other is not job]))
        own = {step.key for step in job.steps}
        pods = sum(new.pods for new in after if any(step.key in own for step in new.steps))
        theirs = [{step.key for step in steps} for steps in now.experiments]
        mine = set[str]().union(*(keys for keys in theirs if keys & own))
        lets_in = any(new.gpus and new.steps[0].key not in mine for new in after)
        if pods >= _WIDER * job.pods or (0 < pods < job.pods and lets_in):
            found.append(job)
    return found


def name_job(job: Job, prefix: str, is_spent: Callable[[str], bool] = lambda _: False) -> Job:
    """The name hashes the steps and the attempt, so creating a Job twice is harmless."""
    readable = re.sub(r"[^a-z0-9]+", "-", f"{prefix[:16]}-{job.steps[0].name}".lower())[:44].strip("-")
    keys = sorted(step.key for step in job.steps)
    names = (f"{readable}-{digest(prefix, keys, attempt)[:10]}" for attempt in count())
    return job.model_copy(update={"name": next(name for name in names if not is_spent(name))})


def simulate(
    experiments: Sequence[Sequence[Step]], finished: Set[str], prefix: str, pools: Sequence[Pool]
) -> list[Job]:
    """The Jobs of an undisturbed run, each as if it had the GPUs to itself."""
    done, jobs = set(finished), []
    anywhere = Pool(memory_gib=sys.maxsize, per_node=sys.maxsize, budget=sys.maxsize)
    while groups := ready_groups(experiments, done, set(), set()):
        for group in groups:
            alone = Situation([group.steps], pools, done)
            [job] = next_jobs(alone) or next_jobs(replace(alone, pools=[anywhere]))
            jobs.append(name_job(job, prefix))
        done.update(step.key for group in groups for step in group.steps)
    return jobs
