"""An output that a transformers model is writing, and how its next tokens are chosen."""

from dataclasses import dataclass, field
from random import Random

import llguidance
import torch
from torch import Tensor

from mbt_stages.engines.interface import Sampling


def sample(logits: Tensor, draws: Tensor, sampling: Sampling) -> Tensor:
    """One token a row, chosen by that row's uniform draw. As in vLLM: temperature, then top-k, then top-p."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    tokens = None
    if sampling.top_k or sampling.top_p < 1:
        logits, tokens = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    chances = (logits / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        chances = chances * (chances.cumsum(-1) - chances < sampling.top_p)
    running = chances.cumsum(-1)
    places = torch.searchsorted(running, (1 - draws[:, None]) * running[:, -1:])  # a draw can be 0, but never 1
    return (places if tokens is None else tokens.gather(-1, places)).squeeze(-1)


@dataclass(eq=False)
class Sequence:
    id: str
    prompt: list[int]
    room: int
    random: Random
    matcher: llguidance.LLMatcher | None = None
    opened: bool = False
    """The prompt ends inside a reasoning block."""
    tokens: list[int] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)
    """A guess at the next tokens, which the model is shown in its next pass."""
    stopped: bool = False
    _draws: list[float] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.stopped or len(self.tokens) == self.room

    def next_draws(self) -> list[float]:
        """Each place in the output has its own draw, so a draft changes no token."""
        end = len(self.tokens) + len(self.draft) + 1
        self._draws += [self.random.random() for _ in range(end - len(self._draws))]
        return self._draws[len(self.tokens) : end]


def advance(sequences: list[Sequence], logits: Tensor, sampling: Sampling, stops: list[int]) -> None:
    """`logits` has a row for each sequence, and one more for each token of its draft. Those count while it is right."""
    logits, counts = logits.float(), [len(sequence.draft) + 1 for sequence in sequences]
    for sequence, rows in zip(sequences, logits.split(counts), strict=True):
        if sequence.matcher:
            allowed = torch.frombuffer(bytearray(sequence.matcher.compute_logit_bias()), dtype=torch.uint8)
            rows.masked_fill_(allowed[: rows.shape[1]].to(rows.device) == 0, -torch.inf)
    draws = [draw for sequence in sequences for draw in sequence.next_draws()]
    chosen = sample(logits, torch.tensor(draws, dtype=torch.float64, device=logits.device), sampling).cpu()
    for sequence, tokens in zip(sequences, chosen.split(counts), strict=True):
        for token, guess in zip(tokens.tolist(), [*sequence.draft, None], strict=True):
            sequence.tokens.append(token)
            sequence.stopped = token in stops
            if sequence.matcher:
                sequence.matcher.consume_token(token)
            if token != guess or sequence.is_finished:
                break
