"""Decodes in padded batches, for a model that cannot run packed."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from mbt_stages.engines.interface import Sampling
from mbt_stages.engines.sequences import Sequence, advance

_SORT_WINDOW = 512
_BATCH_ROWS = 32
_BATCH_PROMPT_TOKENS = 8192


def decode(model: Any, sequences: Iterable[Sequence], sampling: Sampling, stops: list[int]) -> Iterator[Sequence]:
    """Prompts of like length go together, so little is spent on padding."""
    waiting = iter(sequences)
    while rest := sorted(islice(waiting, _SORT_WINDOW), key=lambda sequence: -len(sequence.prompt)):
        while rest:
            size = max(1, min(_BATCH_ROWS, _BATCH_PROMPT_TOKENS // len(rest[0].prompt)))
            yield from _decode_batch(model, rest[:size], sampling, stops)
            rest = rest[size:]


@torch.inference_mode()
def _decode_batch(model: Any, batch: list[Sequence], sampling: Sampling, stops: list[int]) -> Iterator[Sequence]:
    device = model.device
    padding = [len(batch[0].prompt) - len(sequence.prompt) for sequence in batch]
    tokens = torch.tensor([[0] * pad + s.prompt for pad, s in zip(padding, batch, strict=True)], device=device)
    mask = (torch.arange(tokens.shape[1]) >= torch.tensor(padding)[:, None]).long().to(device)
    cache = None
    while True:
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        result = model(
            tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1
        )
        cache = result.past_key_values
        advance(batch, result.logits[:, -1], sampling, stops)
        yield from (sequence for sequence in batch if sequence.is_finished)
        going = [index for index, sequence in enumerate(batch) if not sequence.is_finished]
        if not going:
            return
        if len(going) < len(batch):  # finished rows leave, so one long output does not keep paying for them
            cache.reorder_cache(torch.tensor(going, device=device))
            batch, mask = [batch[index] for index in going], mask[going]
        tokens = torch.tensor([sequence.tokens[-1:] for sequence in batch], device=device)
        mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)
