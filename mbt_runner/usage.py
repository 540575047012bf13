"""How far steps have got, what they have cost, and how long the rest should take."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from mbt_runner.cost import HOUR
from mbt_runner.estimate import Estimate
from mbt_stages.progress import Tally
from mbt_stages.store import Store
from mbt_stages.work import Step


class Count(NamedTuple):
    done: int = 0
    total: int = 0
    rate: float = 0

    @property
    def share(self) -> float:
        return self.done / self.total if self.total else 0

    @property
    def seconds_left(self) -> float | None:
        return (self.total - self.done) / self.rate if self.rate else None


def count_of(tallies: Sequence[Tally], job: str | None = None) -> Count:
    """Of one Job's pods together. Default: the latest Job that got anywhere."""
    counted = [tally for tally in tallies if tally.total]
    job = job or (counted[-1].job if counted else None)
    pods = list({tally.pod: tally for tally in counted if tally.job == job}.values())
    if not pods:
        return Count()
    done = pods[0].inherited + sum(tally.done - tally.inherited for tally in pods)
    return Count(min(done, pods[0].total), pods[0].total, sum(tally.rate for tally in pods))


def begun(store: Store, keys: Set[str]) -> dict[str, list[Tally]]:
    return {path.name: store.tallies(path.name) for path in (store.root / "attempts").glob("*") if path.name in keys}


def share_done(store: Store, keys: Set[str]) -> dict[str, float]:
    return {key: count_of(tallies).share for key, tallies in begun(store, keys).items()}


def seconds_left(
    steps: Sequence[Step],
    estimates: Mapping[str, Estimate],
    counts: Mapping[str, Count],
    widths: Mapping[str, int],
    gpus: float,
) -> float:
    """The GPU time of the steps to come over the experiment's GPUs, and no less than any running step needs.

    `widths` has the GPUs of each running step, whose own pace counts instead of its estimate.
    """
    work, longest = 0.0, 0.0
    for step in steps:
        count = counts.get(step.key, Count())
        if step.key in widths and (seconds := count.seconds_left) is not None:
            work, longest = work + seconds * widths[step.key], max(longest, seconds)
        elif step.key in estimates:
            work += estimates[step.key].gpu_hours * HOUR * (1 - count.share)
    return max(work / gpus, longest)
