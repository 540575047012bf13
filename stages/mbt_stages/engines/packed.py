"""Decodes without padding. A finished sequence makes way for the next, and a loop is checked in long strides."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from operator import eq
from typing import Any

import torch
from torch import Tensor

from mbt_stages.attention import Head, attend
from mbt_stages.engines.interface import Sampling
from mbt_stages.engines.loops import continued, period_of
from mbt_stages.engines.sequences import Sequence, advance

_MOST_ROWS, _MOST_CACHED = 32, 32768
_CACHE_STEP = 256
_LOOK_EVERY, _FIRST_DRAFT, _MOST_DRAFTED = 16, 8, 256


@dataclass
class _Row:
    sequence: Sequence
    cached: int = 0
    """How many of its tokens the cache holds."""
    cache: dict[int, Tensor] = field(default_factory=dict)
    """By layer: (keys and values, heads, tokens, size)."""
    period: int = 0
    stride: int = _FIRST_DRAFT

    def borrow(self, other: "_Row") -> None:
        """Takes over the start that two prompts share: an instruction, or all of a GRPO group's prompt."""
        self.cached = sum(takewhile(bool, map(eq, self.sequence.prompt[:-1], other.sequence.prompt)))
        self.cache = {layer: held[:, :, : self.cached].clone() for layer, held in other.cache.items()}

    def unseen(self) -> list[int]:
        prompt, tokens = self.sequence.prompt, self.sequence.tokens
        return (tokens[self.cached - len(prompt) :] if tokens else prompt[self.cached :]) + self.sequence.draft

    def extend(self, layer: int, new: Tensor) -> Tensor:
        held, end = self.cache.get(layer, new[:, :, :0]), self.cached + new.shape[2]
        if held.shape[2] < end:
            spare = new.new_empty(*new.shape[:2], end - self.cached + max(_CACHE_STEP, end // 8), new.shape[3])
            held = self.cache[layer] = torch.cat([held[:, :, : self.cached], spare], 2)
        held[:, :, self.cached : end] = new
        return held[:, :, :end]

    def guess(self, most: int) -> None:
        """Drafts grow while they are right."""
        sequence, tokens = self.sequence, self.sequence.tokens
        self.cached = len(sequence.prompt) + len(tokens) - 1
        if self.period and tokens[-1] == tokens[-1 - self.period]:
            self.stride = min(2 * self.stride, _MOST_DRAFTED)
        else:
            looks = len(tokens) % _LOOK_EVERY == 0 and not sequence.matcher
            self.period, self.stride = period_of(tokens) if looks else 0, _FIRST_DRAFT
        sequence.draft = continued(tokens, self.period, min(self.stride, most, sequence.room - len(tokens) - 1))


@dataclass
class _Pass:
    rows: list[_Row]
    counts: list[int]
    layer: int = 0
    """Counts calls, since some models run one attention module twice."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, head: Head) -> Tensor:
        self.layer += 1
        new = torch.stack([key, value]).transpose(1, 2).split(self.counts, 2)
        outputs = []
        for row, queries, fresh in zip(self.rows, query.split(self.counts), new, strict=True):
            keys, values = row.extend(self.layer, fresh).transpose(1, 2)
            outputs.append(attend(queries, keys, values, head))
        return torch.cat(outputs)


def _logits(model: Any, rows: list[_Row]) -> Tensor:
    unseen = [row.unseen() for row in rows]
    counts = list(map(len, unseen))
    tokens = [token for part in unseen for token in part]
    positions = [row.cached + place for row, count in zip(rows, counts, strict=True) for place in range(count)]
    ends = zip(rows, accumulate(counts), strict=True)
    wanted = [place for row, end in ends for place in range(end - len(row.sequence.draft) - 1, end)]
    logits: Tensor = model(
        torch.tensor([tokens], device=model.device),
        position_ids=torch.tensor([positions], device=model.device),
        logits_to_keep=torch.tensor(wanted),
        use_cache=False,
        pack=_Pass(rows, counts),
    ).logits[0]
    return logits


@torch.inference_mode()
def decode(model: Any, sequences: Iterable[Sequence], sampling: Sampling, stops: list[int]) -> Iterator[Sequence]:
    waiting, latest = iter(sequences), None
    rows: list[_Row] = []
    while True:
        # One joins at a time, so that each can borrow from the one before.
        has_room = len(rows) < _MOST_ROWS and sum(row.cached for row in rows) < _MOST_CACHED
        if has_room and (sequence := next(waiting, None)):
            rows.append(_Row(sequence))
            if latest:
                rows[-1].borrow(latest)
            latest = rows[-1]
        if not rows:
            return
        # Once the caches are full, the newest rows wait and do not grow.
        before = accumulate((row.cached for row in rows), initial=0)
        moving = [row for row, cached in zip(rows, before, strict=False) if cached < _MOST_CACHED]
        advance([row.sequence for row in moving], _logits(model, moving), sampling, stops)
        yield from (row.sequence for row in rows if row.sequence.is_finished)
        rows = [row for row in rows if not row.sequence.is_finished]
        most = _MOST_DRAFTED // max(sum(bool(row.period) for row in rows), 1)
        for row in moving:
            if not row.sequence.is_finished:
                row.guess(most)
