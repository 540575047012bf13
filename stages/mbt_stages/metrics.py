"""Compares text with a gold answer."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

Scorer = Literal["mbt", "hotpotqa", "musique", "2wiki"]

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_CLOSED_ANSWERS = (["yes"], ["no"], ["noanswer"])


class Score(NamedTuple):
    em: float
    f1: float


_BOTH_EMPTY = {"mbt": Score(0, 0), "hotpotqa": Score(1, 0), "2wiki": Score(1, 0), "musique": Score(1, 1)}


def normalised(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _compare(predicted: list[str], gold: list[str], scorer: Scorer) -> Score:
    if predicted == gold:
        return Score(1, 1) if gold else _BOTH_EMPTY[scorer]
    if scorer in ("hotpotqa", "2wiki") and (predicted in _CLOSED_ANSWERS or gold in _CLOSED_ANSWERS):
        return Score(0, 0)
    shared = (Counter(predicted) & Counter(gold)).total()
    return Score(0, 2 * shared / (len(predicted) + len(gold)))


def score(prediction: str | None, answer: str, aliases: Sequence[str] = (), scorer: Scorer = "mbt") -> Score:
    """Exact match and token F1, each the best over the answer and its aliases. No prediction scores 0."""
    if prediction is None:
        return Score(0, 0)
    golds = [answer] if scorer == "hotpotqa" else [answer, *aliases]
    predicted = normalised(prediction)
    scores = [_compare(predicted, normalised(gold), scorer) for gold in golds]
    return Score(max(s.em for s in scores), max(s.f1 for s in scores))


def mentions_answer(trace: str, answer: str, aliases: Sequence[str] = ()) -> bool:
    """The substring match of Appendix D."""
    lowered = trace.lower()
    return any(gold and gold.lower() in lowered for gold in (answer, *aliases))
