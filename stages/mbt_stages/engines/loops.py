"""Finds outputs that repeat themselves, and guesses how they go on. A guess is only ever checked, never trusted."""

import math
from itertools import cycle, islice

from mbt_stages.engines.interface import Sampling

_SHORTEST_MATCH, _LONGEST_PERIOD = 32, 4096


def period_of(tokens: list[int]) -> int:
    """The length of a stretch that the tokens end with twice over, or 0."""
    text = "".join(map(chr, tokens[-2 * _LONGEST_PERIOD :]))
    ending, end = text[-_SHORTEST_MATCH:], len(text) - 1
    while (start := text.rfind(ending, 0, end)) >= 0:
        period = len(text) - len(ending) - start
        if text[-period:] == text[-2 * period : -period]:
            return period
        end = start + len(ending) - 1
    return 0


def continued(tokens: list[int], period: int, count: int) -> list[int]:
    return list(islice(cycle(tokens[-period:]), count)) if period else []


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature == 0 or sampling.top_k == 1


def can_be_certain(sampling: Sampling) -> bool:
    """Whether `is_certain` can hold for any token."""
    return _is_greedy(sampling) or (sampling.temperature <= 1 and sampling.top_p < 1)


def is_certain(log_probability: float, rank: int, sampling: Sampling) -> bool:
    """Whether sampling could choose no other token, given the model's own probability of this one.

    At a temperature of at most 1, the others weigh most if they are one token. If top-p drops even that, it drops all.
    """
    if rank != 1 or not can_be_certain(sampling):
        return False
    if _is_greedy(sampling):
        return True
    odds_against = math.expm1(-log_probability)
    return odds_against < math.pow((1 - sampling.top_p) / sampling.top_p, sampling.temperature)
