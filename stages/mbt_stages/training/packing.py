"""Deals an update's sequences into micro-batches that are sized by tokens. Pure."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

_KEYS_PER_TOKEN = 16
"""A layer's keys and values for this many tokens take about the memory of all its activations for one."""


@dataclass(frozen=True)
class Target:
    """Tokens that carry loss."""

    tokens: list[int]
    weight: float
    """Of each token, in the update's loss."""
    advantage: float = 0.0


@dataclass(frozen=True)
class Group:
    """A prompt, and what follows it: a GRPO group, or one SFT row."""

    prompt: list[int]
    targets: list[Target]

    @property
    def size(self) -> int:
        """The memory that it needs, in tokens. Each further target gets its own copy of the prompt's keys."""
        copies = (len(self.targets) - 1) * len(self.prompt) // _KEYS_PER_TOKEN
        return len(self.prompt) + sum(len(target.tokens) for target in self.targets) + copies


MicroBatch = list[Group]
_FILLER = Group([0], [Target([0, 0], weight=0.0)])


def size_of(batch: MicroBatch, padded: bool) -> int:
    sizes = [group.size for group in batch]
    return len(sizes) * max(sizes) if padded else sum(sizes)


def _pieces(group: Group, limit: int) -> Iterator[Group]:
    """Halves a group until each piece is within the limit, or is one sequence. Every piece repeats the prompt."""
    if group.size <= limit or len(group.targets) == 1:
        yield group
    else:
        for half in (group.targets[::2], group.targets[1::2]):
            yield from _pieces(Group(group.prompt, half), limit)


def _cut(sizes: list[int], most: int, padded: bool) -> list[int]:
    """Where each micro-batch starts, for sizes in falling order."""
    starts, used = [0], 0
    for index, size in enumerate(sizes):
        used += sizes[starts[-1]] if padded else size
        if used > most and index > starts[-1]:
            starts.append(index)
            used = size
    return starts


def deal(groups: list[Group], tokens: int, limit: int, processes: int, padded: bool) -> list[list[MicroBatch]]:
    """Rounds of one micro-batch for each process. Those of a round are alike in size, since they wait for each other.

    A micro-batch has at most `tokens`, unless it is one group. A group is split only past `limit`, or if `padded`.
    """
    pieces = [piece for group in groups for piece in _pieces(group, 0 if padded else limit)]
    pieces.sort(key=lambda piece: -piece.size)
    sizes = [piece.size for piece in pieces]
    count = -(-len(_cut(sizes, tokens, padded)) // processes) * processes
    even = bisect_left(range(tokens), True, key=lambda most: len(_cut(sizes, most, padded)) <= count)
    starts = _cut(sizes, even, padded)
    batches = [pieces[start:end] for start, end in zip(starts, [*starts[1:], len(pieces)], strict=True)]
    batches.sort(key=lambda batch: -size_of(batch, padded))
    batches += [[_FILLER]] * (-len(batches) % processes)
    return [batches[start : start + processes] for start in range(0, len(batches), processes)]
