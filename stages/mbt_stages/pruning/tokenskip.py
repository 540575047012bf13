"""TokenSkip: keeps the words that LLMLingua-2's classifier rates highest.

The `llmlingua` package is not used. It needs a download from a third party, takes one trace at a time, and rebuilds
text from tokens, which loses spacing and unknown characters. A test checks that the same words are kept.
"""

import string
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import ClassVar

import numpy as np
import torch
from transformers import AutoModelForTokenClassification

from mbt_stages.attempt import Attempt
from mbt_stages.chat import config_and_tokenizer
from mbt_stages.errors import UserError
from mbt_stages.files import Row
from mbt_stages.hardware import loading_options
from mbt_stages.settings import row_seed
from mbt_stages.stages.prune import Tokens
from mbt_stages.weights import locate

_CHUNK_TOKENS = 510  # the classifier reads 512, two of them special
_BATCH_TOKENS = 8192


@dataclass
class _Chunk:
    tokens: list[int]
    spans: list[tuple[int, int]]
    """Of each token, in the trace."""
    word_starts: list[int]


def draw_ratio(ratios: list[float], seed: int, question: str) -> float:
    return Random(row_seed(seed, f"ratio of {question}")).choice(ratios)


def kept_spans(chunk: _Chunk, chances: np.ndarray, ratio: float) -> list[tuple[int, int]]:
    """LLMLingua-2's rule: a word scores the mean of its tokens, and stays if that is over a percentile of the chunk."""
    words = list(pairwise([*chunk.word_starts, len(chunk.tokens)]))
    scores = np.array([chances[start:end].mean() for start, end in words])
    by_token = np.repeat(scores, [end - start for start, end in words])
    threshold = np.percentile(by_token, min(round(100 * (1 - ratio)) + 1, 100))
    kept = (scores > threshold) | (scores == scores.max())
    return [(chunk.spans[a][0], chunk.spans[b - 1][1]) for (a, b), keep in zip(words, kept, strict=True) if keep]


def _join(trace: str, spans: list[tuple[int, int]]) -> str:
    """Words that touched still do. Any other gap becomes one space."""
    parts, last = [], 0
    for start, end in spans:
        parts += [" " * (start > last), trace[max(start, last) : end]]
        last = max(end, last)
    return " ".join("".join(parts).split())


class TokenSkip:
    columns: ClassVar = {"ratio": float}

    def __init__(self, settings: Tokens, attempt: Attempt) -> None:
        self._settings = settings
        folder = locate(attempt.model.weights, attempt.store)
        config, self._tokenizer = config_and_tokenizer(folder, attempt.model)
        if "ForTokenClassification" not in str(config.architectures):
            raise UserError(
                f"{attempt.model.weights.name} does not classify tokens. Set `tokenskip.model` to an LLMLingua-2 model."
            )
        self._model = AutoModelForTokenClassification.from_pretrained(folder, **loading_options(attempt.model))

    def prune(self, traces: list[Row]) -> Iterator[Row]:
        ratios = [draw_ratio(self._settings.ratios, self._settings.seed, row["question"]["id"]) for row in traces]
        chunks = [self._chunks(row["trace"]) if ratio < 1 else [] for row, ratio in zip(traces, ratios, strict=True)]
        chances = iter(self._chances([chunk for own in chunks for chunk in own]))
        for row, ratio, own in zip(traces, ratios, chunks, strict=True):
            spans = [span for chunk in own for span in kept_spans(chunk, next(chances), ratio)]
            yield {"reasoning": _join(row["trace"], spans) if own else row["trace"], "ratio": ratio}

    def _chunks(self, trace: str) -> list[_Chunk]:
        """Each ends at a full stop, if there is one within reach."""
        encoded = self._tokenizer(trace, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        pieces, words, chunks, start = encoded.tokens(), encoded.word_ids(), [], 0
        while start < len(pieces):
            end = min(start + _CHUNK_TOKENS, len(pieces))
            if end < len(pieces):
                end = next((place + 1 for place in range(end - 1, start, -1) if pieces[place] == "."), end)
            firsts = [
                place - start
                for place in range(start, end)
                if place == start or words[place] != words[place - 1] or pieces[place] in string.punctuation
            ]
            chunks.append(_Chunk(encoded.input_ids[start:end], encoded.offset_mapping[start:end], firsts))
            start = end
        return chunks

    @torch.inference_mode()
    def _chances(self, chunks: list[_Chunk]) -> list[np.ndarray]:
        """How likely each token is to be worth keeping. Chunks of like length share a batch."""
        first, last = self._tokenizer.cls_token_id, self._tokenizer.sep_token_id
        rest = sorted(range(len(chunks)), key=lambda index: -len(chunks[index].tokens))
        found: dict[int, np.ndarray] = {}
        while rest:
            longest = len(chunks[rest[0]].tokens)
            batch = [i for i in rest[: _BATCH_TOKENS // longest] if len(chunks[i].tokens) >= 0.8 * longest]
            rows = [[first, *chunks[index].tokens, last] for index in batch]
            padded = self._tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
            chances = self._model(**padded.to(self._model.device)).logits.float().softmax(-1)[:, 1:, 1]
            found |= dict(zip(batch, chances.cpu().numpy(), strict=True))
            rest = rest[len(batch) :]
        return [found[index] for index in range(len(chunks))]
