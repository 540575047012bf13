"""LIMOPro: drops the functional steps whose removal makes the answer least surprising."""

import math
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from transformers import AutoModelForCausalLM, DynamicCache, DynamicLayer

from mbt_stages.answers import ANSWER, extract_answer
from mbt_stages.attempt import Attempt
from mbt_stages.chat import Chat
from mbt_stages.engines.interface import PROMPT_TOO_LONG
from mbt_stages.files import Row
from mbt_stages.hardware import loading_options
from mbt_stages.rubrics import PROGRESSIVE
from mbt_stages.stages.prune import Steps
from mbt_stages.weights import locate

_PASS_TOKENS = 2048
"""In float32 a GPU's attention may hold the square of a pass's length, which for a long trace is tens of gigabytes."""


def quotas(kinds: Sequence[str], drop: float) -> dict[str, int]:
    """How many steps go from each functional kind that loses any. It rounds down, so half of one step is none."""
    counts = Counter(kind for kind in kinds if kind != PROGRESSIVE)
    return {kind: quota for kind, count in counts.items() if (quota := math.floor(count * drop + 1e-9))}


def least_important(kinds: Sequence[str], importance: dict[int, float], drop: float) -> set[int]:
    ranked = sorted(importance, key=importance.__getitem__)
    return {i for kind, quota in quotas(kinds, drop).items() for i in [i for i in ranked if kinds[i] == kind][:quota]}


def without(steps: Sequence[str], dropped: Collection[int]) -> str:
    """The other steps, in their own words. A paragraph that loses its last step still ends there."""
    text = ""
    for index, step in enumerate(steps):
        if index not in dropped:
            text += step
        elif (gap := step[len(step.rstrip()) :]).count("\n") > text[len(text.rstrip()) :].count("\n"):
            text = text.rstrip() + gap
    return text.strip()


class LimoPro:
    columns: ClassVar = {"kinds": list[str], "importance": list[float], "kept": list[bool]}

    def __init__(self, settings: Steps, attempt: Attempt) -> None:
        self._settings = settings
        folder = locate(attempt.model.weights, attempt.store)
        self._chat = Chat(folder, attempt.model)
        self._model = AutoModelForCausalLM.from_pretrained(folder, **loading_options(attempt.model))

    def prune(self, traces: list[Row]) -> Iterator[Row]:
        return ({"error": "not segmented"} if row["error"] else self._prune(row) for row in traces)

    def _prune(self, row: Row) -> Row:
        steps, kinds = [row["trace"][a:b] for a, b in pairwise([*row["starts"], len(row["trace"])])], row["kinds"]
        losing, importance = quotas(kinds, self._settings.drop), {}
        if at_risk := [index for index, kind in enumerate(kinds) if kind in losing]:
            prompt = self._chat.prompt(self._settings.conversation.messages(row["question"]))
            answer = self._chat.encode(extract_answer(row["final"]) or row["question"]["answer"])
            traces = [row["trace"], *(without(steps, {index}) for index in at_risk)]
            sequences = [prompt + self._chat.encode(self._chat.frame(trace, ANSWER)) + answer for trace in traces]
            if max(map(len, sequences)) > self._chat.context:
                return {"error": PROMPT_TOO_LONG}
            whole, *others = self.log_perplexities(sequences, len(answer))
            importance = {index: other - whole for index, other in zip(at_risk, others, strict=True)}
        dropped = least_important(kinds, importance, self._settings.drop)
        return {
            "reasoning": without(steps, dropped),
            "kinds": kinds,
            "importance": [importance.get(index) for index in range(len(steps))],
            "kept": [index not in dropped for index in range(len(steps))],
        }

    @torch.inference_mode()
    def log_perplexities(self, sequences: list[list[int]], scored: int) -> list[float]:
        """Of the last `scored` tokens of each sequence. What one shares with the first is computed only once."""
        shared = [min(len(os.path.commonprefix([sequences[0], s])), len(s) - scored - 1) for s in sequences]  # noqa: RUF071
        cache: Any = DynamicCache(config=self._model.config)
        if any(type(layer) is not DynamicLayer for layer in cache.layers):  # windows and recurrent states can't rewind
            cache = None
        found = {}
        # Each pass rewinds at least as far as the one before, so what remains in the cache is the first sequence's.
        for index in sorted(range(len(sequences)), key=lambda index: -shared[index]):
            start = shared[index] if cache is not None and index else 0
            if start:
                cache.crop(start - cache.get_seq_length())
            tokens = torch.tensor(sequences[index][start:], device=self._model.device)
            while cache is not None and len(tokens) > _PASS_TOKENS + scored:
                self._model(tokens[None, :_PASS_TOKENS], past_key_values=cache, use_cache=True, logits_to_keep=1)
                tokens = tokens[_PASS_TOKENS:]
            result = self._model(
                tokens[None, :-1], past_key_values=cache, use_cache=cache is not None, logits_to_keep=scored
            )
            found[index] = torch.nn.functional.cross_entropy(result.logits[0].float(), tokens[-scored:]).item()
        return [found[index] for index in range(len(sequences))]
