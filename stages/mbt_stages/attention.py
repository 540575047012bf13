"""Lets a transformers model run several sequences as one unpadded row.

The model is called with `pack=`, which knows the keys that each token may see. Training and decoding have one each.
"""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PACKED = "packed"
_FLASH_HEAD_SIZE = 256


@dataclass(frozen=True)
class Head:
    """How one layer attends."""

    scale: float | None
    window: int | None
    dropout: float = 0.0


class Pack(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, head: Head) -> Tensor:
        """Tensors are (tokens, heads, size), here and below."""
        ...


def attend(query: Tensor, key: Tensor, value: Tensor, head: Head) -> Tensor:
    """Causal attention of one sequence, whose queries are its last tokens."""
    queries, heads, size = query.shape
    if head.window:
        key, value = key[-(queries + head.window - 1) :], value[-(queries + head.window - 1) :]
    keys, sharing = len(key), heads // key.shape[1]
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    run = partial(scaled_dot_product_attention, dropout_p=head.dropout, scale=head.scale)
    if queries == keys <= (head.window or keys):
        if query.is_cuda:  # there, only FlashAttention takes shared key heads without holding every score
            key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
        return run(query, key, value, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
    mask = None
    if queries > 1:
        hidden = query.new_full((queries, keys), -torch.inf)
        mask = hidden.triu(keys - queries + 1)
        mask = (mask + hidden.tril(keys - queries - head.window) if head.window else mask).repeat(sharing, 1)
    # Heads that share a key head act as one with more queries, so that it is read once.
    output = run(query.reshape(1, -1, sharing * queries, size), key, value, mask)
    return output.reshape(heads, queries, size).transpose(0, 1)


class Branches:
    """A row of stretches. Each sees itself causally, and before that a prompt that lies earlier in the row, if any."""

    def __init__(self, stretches: list[tuple[range, range]], device: torch.device | str) -> None:
        """For each stretch, in the row's order: where its prompt is, and where it is."""
        self._queries = [len(own) for _, own in stretches]
        self._keys = [len(prompt) + len(own) for prompt, own in stretches]
        self._starts = [
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (self._queries, self._keys)
        ]
        seen = [torch.arange(part.start, part.stop) for stretch in stretches for part in stretch]
        self._seen = torch.cat(seen).to(device) if self._keys != self._queries else None
        positions = [torch.arange(len(prompt), len(prompt) + len(own)) for prompt, own in stretches]
        self.windows: set[int | None] = set()
        """Those that layers have asked for."""
        self.positions = torch.cat(positions)[None].to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, head: Head) -> Tensor:
        self.windows.add(head.window)
        if self._seen is not None:
            key, value = key.index_select(0, self._seen), value.index_select(0, self._seen)
        fits_flash = value.dtype == torch.bfloat16 and query.shape[-1] <= _FLASH_HEAD_SIZE
        kernel = self.with_flash if query.is_cuda and fits_flash and not head.dropout else self.one_by_one
        return kernel(query, key, value, head)

    def with_flash(self, query: Tensor, key: Tensor, value: Tensor, head: Head) -> Tensor:
        """FlashAttention-2 aligns a stretch's queries with its last keys."""
        output = varlen_attn(
            query,
            key,
            value,
            self._starts[0],
            self._starts[1],
            max(self._queries),
            max(self._keys),
            scale=head.scale,
            window_size=(head.window - 1 if head.window else -1, 0),
            enable_gqa=True,
        )
        assert isinstance(output, Tensor)
        return output

    def one_by_one(self, query: Tensor, key: Tensor, value: Tensor, head: Head) -> Tensor:
        parts = zip(query.split(self._queries), key.split(self._keys), value.split(self._keys), strict=True)
        return torch.cat([attend(*part, head) for part in parts])


def _attention(
    layer: object, query: Tensor, key: Tensor, value: Tensor, mask: None, *, pack: Pack, **options: Any
) -> tuple[Tensor, None]:
    if (
        mask is not None
        or key.shape != value.shape
        or any(options.get(name) is not None for name in ("softcap", "s_aux"))
    ):
        raise NotImplementedError("its attention has a bias, a cap, sinks or keys of their own size")
    head = Head(options.get("scaling"), options.get("sliding_window"), options.get("dropout", 0.0))
    query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
    return pack.attend(query, key, value, head)[None], None


AttentionInterface.register(PACKED, torch.compiler.disable(_attention))


def _why_not(model: Any) -> str:
    config = model.config.get_text_config()
    # No short trial would show these.
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    if any(name in str(getattr(config, "rope_parameters", "")) for name in ("'longrope'", "'dynamic'")):
        return "its positions depend on the longest sequence"
    if not (model._supports_attention_backend and model._supports_flash_attn):
        return "its attention cannot be replaced"

    tokens = torch.arange(24, device=model.device)[None] * 37 % config.vocab_size
    expected = model.base_model(input_ids=tokens[:, [*range(8), *range(16, 24)]], use_cache=False)[0][0, 8:].float()
    model.set_attn_implementation(PACKED)
    pack = Branches([(range(0), range(16)), (range(8), range(16, 24))], model.device)
    try:
        found = model.base_model(input_ids=tokens, position_ids=pack.positions, use_cache=False, pack=pack)[0][0, 16:]
    except Exception as error:  # its own attention has just worked
        return str(error) if isinstance(error, NotImplementedError) else "its layers cannot take a packed row"
    if getattr(config, "sliding_window", None) and kinds != {"full_attention"} and not any(pack.windows):
        return "its sliding window is only in its mask"
    allowed = 1e-4 if model.dtype == torch.float32 else 0.1
    return "" if (found - expected).norm() <= allowed * expected.norm() else "a trial gave other results"


@torch.no_grad()
def use_packing(model: Any) -> str:
    """Switches a freshly loaded model to packed rows, if that is exact for it. Otherwise says why it is not."""
    own = model.config._attn_implementation
    if reason := _why_not(model):
        model.set_attn_implementation(own)
    return reason
