"""Fits prompts and training targets to a model's chat template."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from mbt_stages.answers import ANSWER, END_ANSWER, END_THINK, THINK, opens_reasoning, split_reasoning, with_think_tags
from mbt_stages.engines.interface import Message, Sampling
from mbt_stages.errors import UserError
from mbt_stages.model import Model

_BATCH_TEXTS = 256
_PROBE: list[Message] = [{"role": "user", "content": "?"}]


def config_and_tokenizer(folder: Path, model: Model) -> tuple[Any, Any]:
    try:
        return AutoConfig.from_pretrained(folder, **model.trust), AutoTokenizer.from_pretrained(folder, **model.trust)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise UserError(
            f"{model.weights.name} needs code of its own. If you trust it, give the model `trust_remote_code: true`."
        ) from error


class Chat:
    def __init__(self, folder: Path, model: Model) -> None:
        config, self.tokenizer = config_and_tokenizer(folder, model)
        if not self.tokenizer.chat_template:
            raise UserError(f"{model.weights.name} has no chat template. Choose an instruction-tuned model.")
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        if not (limit or model.context):
            raise UserError(f"{model.weights.name} does not state its context length. Give it a `context` in the spec.")
        if limit and model.context and model.context > limit:
            raise UserError(f"{model.weights.name} holds {limit} tokens. Lower its `context` of {model.context}.")
        self.context: int = model.context or limit or 0

    def render(self, messages: list[Message], **options: Any) -> str:
        text: str = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        return text

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        return tokens

    def encode_all(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """In batches, which the tokenizer spreads over the cores."""
        rest = iter(texts)
        while batch := list(islice(rest, _BATCH_TEXTS)):
            yield from self.tokenizer(batch, add_special_tokens=False, return_attention_mask=False).input_ids

    def split(self, tokens: list[int], opened: bool) -> tuple[str, str]:
        """An output's reasoning and final message. Special tokens go only once they have shown where these part."""
        text = with_think_tags(self.tokenizer.decode(tokens, skip_special_tokens=False))
        reasoning, final = (self._special_text.sub("", part).strip() for part in split_reasoning(text, opened))
        return reasoning, final

    def prompt(self, messages: list[Message]) -> list[int]:
        return self.encode(self.render(messages))

    def start(self, messages: list[Message], sampling: Sampling) -> tuple[list[int], bool, int]:
        """A request's prompt, whether that ends inside a reasoning block, and how many tokens may follow it."""
        text = self.render(messages, **sampling.model_dump(include={"reasoning_effort"}, exclude_none=True))
        prompt = self.encode(text)
        return prompt, opens_reasoning(text), min(sampling.max_tokens, self.context - len(prompt))

    @cached_property
    def opens_reasoning(self) -> bool:
        return opens_reasoning(self._assistant_prefix)

    @cached_property
    def end_of_turn(self) -> int:
        """The special token with which the template closes an assistant's message. It is not always `eos_token`."""
        reply = "A reply"
        messages = [*_PROBE, {"role": "assistant", "content": reply}]
        after = self.tokenizer.apply_chat_template(messages, tokenize=False).rpartition(reply)[2]
        return next((token for token in self.encode(after) if token in self._special), int(self.tokenizer.eos_token_id))

    def stop_tokens(self, generation_config: Any) -> list[int]:
        stated = generation_config.eos_token_id
        tokens = [self.end_of_turn, self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def frame(self, reasoning: str, final: str) -> str:
        """What a model should write after `prompt`. Without a `<think>` token, the tags are ordinary text."""
        prefix = self._assistant_prefix
        if prefix.rstrip().endswith(END_THINK):  # the template has opened and closed an empty block
            return f"{reasoning}\n\n{final}".lstrip()
        if self.opens_reasoning:
            return ("" if prefix.endswith("\n") else "\n") + f"{reasoning}\n{END_THINK}\n\n{final}"
        return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{final}"

    @cached_property
    def _special(self) -> dict[int, str]:
        return {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def _special_text(self) -> re.Pattern[str]:
        return re.compile(
            "|".join(re.escape(text) for text in self._special.values() if text not in (ANSWER, END_ANSWER))
        )

    @cached_property
    def _assistant_prefix(self) -> str:
        return self.render(_PROBE)
