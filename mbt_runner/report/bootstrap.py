"""Resamples of a dataset's questions. Every cell gets the same ones, so comparisons are paired."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from mbt_runner.report.equations import Floats, ratio

RESAMPLES = 1000
_BLOCK_VALUES = 2**19


class Bootstrap:
    """A statistic is an array of **draws**: its value on the questions as they are, then on each resample."""

    def __init__(self, questions: int, resamples: int = RESAMPLES) -> None:
        random = np.random.default_rng(0)
        self._counts = np.ones((1 + resamples, questions), np.uint8)
        for counts in self._counts[1:]:
            counts[:] = np.bincount(random.integers(questions, size=questions), minlength=questions)

    def means(self, columns: Floats) -> Floats:
        """The draws of each column's mean, over the questions for which it is not NaN."""
        known = ~np.isnan(columns)
        stacked = np.concatenate([np.where(known, columns, 0), known])
        sums = np.concatenate([stacked @ weights.T for _, weights in self._blocks(32)], axis=1)
        return ratio(sums[: len(columns)], sums[len(columns) :])

    def means_given(
        self, columns: Callable[[Floats], tuple[Floats, ...]], given: Floats, where: NDArray[np.bool_]
    ) -> Floats:
        """The same, for columns that depend on another statistic. They are of the questions at `where` alone."""
        found = []
        for place, weights in self._blocks(1):
            own = weights[:, where]
            found.append([ratio(np.vecdot(own, column), own.sum(1)) for column in columns(given[place, None])])
        return np.concatenate(found, axis=1)

    def _blocks(self, fewest: int) -> Iterator[tuple[slice, Floats]]:
        size = max(_BLOCK_VALUES // self._counts.shape[1], fewest)
        for start in range(0, len(self._counts), size):
            yield slice(start, start + size), self._counts[start : start + size].astype(float)


def interval(draws: Floats) -> tuple[float, float]:
    """The 95% percentile interval, over the resamples in which the statistic is defined."""
    low, high = np.quantile(draws[~np.isnan(draws)], [0.025, 0.975])
    return float(low), float(high)


def within_noise(one: Floats, other: Floats) -> bool:
    low, high = interval(np.round(one - other, 9))
    return low <= 0 <= high
