"""The engine that needs no GPU: our own decoding over a transformers model."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

import llguidance
import llguidance.hf
import torch
from transformers import AutoModelForCausalLM

from mbt_stages.attention import use_packing
from mbt_stages.chat import Chat
from mbt_stages.engines import packed, padded
from mbt_stages.engines.interface import PROMPT_TOO_LONG, Completion, Request, Sampling
from mbt_stages.engines.sequences import Sequence
from mbt_stages.errors import UserError
from mbt_stages.hardware import loading_options
from mbt_stages.model import Model

_SPACING: Any = {"whitespace_flexible": False, "key_separator": ": ", "item_separator": ", "}
"""Free whitespace would let a model pad its JSON up to the token cap."""


class TransformersEngine:
    def __init__(self, folder: Path, model: Model, device: torch.device | None = None) -> None:
        """Without a `device`, the model spreads over all GPUs."""
        if model.quantization:
            raise UserError(f"`quantization` of {model.weights.name} needs vLLM. Remove it, or set `engine: vllm`.")
        self._chat = Chat(folder, model)
        options = loading_options(model) | ({"device_map": str(device)} if device else {})
        self.model = AutoModelForCausalLM.from_pretrained(folder, **options)
        self._stops = self._chat.stop_tokens(self.model.generation_config)
        self._decode = padded.decode if use_packing(self.model) else packed.decode

    def decode(self, sequences: Iterable[Sequence], sampling: Sampling) -> Iterator[Sequence]:
        """Writes each to its end, and yields it then."""
        return self._decode(self.model, sequences, sampling, self._stops)

    def complete(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        too_long = []

        def fitting() -> Iterator[Sequence]:
            for request in requests:
                if (sequence := self._start(request, sampling)).room > 0:
                    yield sequence
                else:
                    too_long.append(Completion(request.id, error=PROMPT_TOO_LONG))

        for done in self.decode(fitting(), sampling):
            reasoning, final = self._chat.split(done.tokens, done.opened)
            yield Completion(done.id, reasoning, final, not done.stopped, len(done.prompt), len(done.tokens))
        yield from too_long

    def _start(self, request: Request, sampling: Sampling) -> Sequence:
        prompt, opened, room = self._chat.start(request.messages, sampling)
        matcher = None
        if request.json_schema:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(request.json_schema, overrides=_SPACING)
            matcher = llguidance.LLMatcher(self._grammar_tokenizer, grammar)
        return Sequence(request.id, prompt, room, Random(request.seed), matcher, opened and not matcher)

    @cached_property
    def _grammar_tokenizer(self) -> llguidance.LLTokenizer:
        size = self.model.config.get_text_config().vocab_size
        return llguidance.hf.from_tokenizer(self._chat.tokenizer, n_vocab=size, eos_token=self._chat.end_of_turn)
