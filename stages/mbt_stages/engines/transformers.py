"""The engine that needs no GPU: a batched decoding loop over a transformers model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import llguidance
import llguidance.hf
import torch
from transformers import AutoModelForCausalLM

from mbt_stages.answers import opens_reasoning
from mbt_stages.chat import Chat
from mbt_stages.engines.interface import PROMPT_TOO_LONG, Completion, Request, Sampling
from mbt_stages.errors import UserError
from mbt_stages.hardware import loading_options
from mbt_stages.model import Model

_SORT_WINDOW = 512
_BATCH_ROWS = 32
_BATCH_PROMPT_TOKENS = 8192
_SPACING: Any = {"whitespace_flexible": False, "key_separator": ": ", "item_separator": ", "}
"""Free whitespace would let a model pad its JSON up to the token cap."""


@dataclass
class _Sequence:
    id: str
    prompt: list[int]
    opened: bool
    room: int
    random: Random
    matcher: llguidance.LLMatcher | None
    tokens: list[int] = field(default_factory=list)


def sample(logits: torch.Tensor, draws: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """One token a row, chosen by that row's uniform draw. As in vLLM: temperature, then top-k, then top-p."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    top, tokens = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    chances = (top / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        chances = chances * (chances.cumsum(-1) - chances < sampling.top_p)
    running = chances.cumsum(-1)
    return tokens.gather(-1, torch.searchsorted(running, draws[:, None] * running[:, -1:])).squeeze(-1)


def _batches(sequences: list[_Sequence]) -> Iterator[list[_Sequence]]:
    """Prompts of like length go together, so little is spent on padding."""
    rest = sorted(sequences, key=lambda sequence: -len(sequence.prompt))
    while rest:
        size = max(1, min(_BATCH_ROWS, _BATCH_PROMPT_TOKENS // len(rest[0].prompt)))
        yield rest[:size]
        rest = rest[size:]


class TransformersEngine:
    def __init__(self, folder: Path, model: Model) -> None:
        if model.quantization:
            raise UserError(f"`quantization` of {model.weights.name} needs vLLM. Remove it, or set `engine: vllm`.")
        self._chat = Chat(folder, model)
        self._model = AutoModelForCausalLM.from_pretrained(folder, **loading_options(model))
        self._stops = self._chat.stop_tokens(self._model.generation_config)

    def complete(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        rest = iter(requests)
        while window := [self._start(request, sampling) for request in islice(rest, _SORT_WINDOW)]:
            yield from (Completion(sequence.id, error=PROMPT_TOO_LONG) for sequence in window if sequence.room < 1)
            for batch in _batches([sequence for sequence in window if sequence.room >= 1]):
                yield from self._decode(batch, sampling)

    def _start(self, request: Request, sampling: Sampling) -> _Sequence:
        options = {"reasoning_effort": sampling.reasoning_effort} if sampling.reasoning_effort else {}
        text = self._chat.render(request.messages, **options)
        prompt = self._chat.encode(text)
        room = min(sampling.max_tokens, self._chat.context - len(prompt))
        matcher = None
        if request.json_schema:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(request.json_schema, overrides=_SPACING)
            matcher = llguidance.LLMatcher(self._grammar_tokenizer, grammar)
        opened = opens_reasoning(text) and not matcher
        return _Sequence(request.id, prompt, opened, room, Random(request.seed), matcher)

    @cached_property
    def _grammar_tokenizer(self) -> llguidance.LLTokenizer:
        size = self._model.config.get_text_config().vocab_size
        return llguidance.hf.from_tokenizer(self._chat.tokenizer, n_vocab=size, eos_token=self._chat.end_of_turn)

    @torch.inference_mode()
    def _decode(self, batch: list[_Sequence], sampling: Sampling) -> Iterator[Completion]:
        device = self._model.device
        padding = [len(batch[0].prompt) - len(sequence.prompt) for sequence in batch]
        tokens = torch.tensor([[0] * pad + s.prompt for pad, s in zip(padding, batch, strict=True)], device=device)
        mask = (torch.arange(tokens.shape[1]) >= torch.tensor(padding)[:, None]).long().to(device)
        cache = None
        while batch:
            positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            result = self._model(
                tokens,
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            cache = result.past_key_values
            chosen = self._choose(result.logits[:, -1].float(), batch, sampling)
            going = []
            for index, sequence in enumerate(batch):
                stopped = sequence.tokens[-1] in self._stops
                if stopped or len(sequence.tokens) == sequence.room:
                    yield self._finish(sequence, stopped)
                else:
                    going.append(index)
            kept = torch.tensor(going, dtype=torch.long, device=device)
            if len(going) < len(batch):  # finished rows leave, so one long output does not keep paying for them
                cache.reorder_cache(kept)
                batch = [batch[index] for index in going]
            tokens = chosen.to(device)[kept, None]
            mask = torch.cat([mask[kept], torch.ones_like(tokens)], dim=1)

    def _choose(self, logits: torch.Tensor, batch: list[_Sequence], sampling: Sampling) -> torch.Tensor:
        for row, sequence in zip(logits, batch, strict=True):
            if sequence.matcher:
                allowed = torch.frombuffer(bytearray(sequence.matcher.compute_logit_bias()), dtype=torch.uint8)
                row.masked_fill_(allowed[: len(row)].to(row.device) == 0, -torch.inf)
        chosen = sample(logits, torch.tensor([s.random.random() for s in batch], device=logits.device), sampling)
        for token, sequence in zip(chosen.tolist(), batch, strict=True):
            sequence.tokens.append(token)
            if sequence.matcher:
                sequence.matcher.consume_token(token)
        return chosen

    def _finish(self, sequence: _Sequence, stopped: bool) -> Completion:
        reasoning, final = self._chat.split(sequence.tokens, sequence.opened)
        return Completion(sequence.id, reasoning, final, not stopped, len(sequence.prompt), len(sequence.tokens))
