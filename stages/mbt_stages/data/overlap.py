"""Finds questions that training and evaluation share."""

from collections.abc import Iterable

from mbt_stages.data.questions import same_text
from mbt_stages.errors import UserError
from mbt_stages.files import Row
from mbt_stages.metrics import normalised
from mbt_stages.settings import digest

_SHOWN = 3
_QUOTES = str.maketrans("", "", "'\"\u2018\u2019\u201c\u201d")


def _wording(question: Row) -> str:
    return same_text(question["question"].translate(_QUOTES)).rstrip("?. ")


def _marks(question: Row) -> set[str]:
    """The same words, such as "Who wrote it?", ask something else of other passages with another answer."""
    golds = (normalised(same_text(gold)) for gold in (question["answer"], *question["aliases"]))
    return {digest(sorted(same_text(p["text"]) for p in question["passages"]), "passages"), *map(digest, golds)}


class HeldOut:
    """The questions of evaluation data."""

    def __init__(self, datasets: dict[str, Iterable[Row]]) -> None:
        self._known: dict[str, dict[str, str]] = {}
        for name, questions in datasets.items():
            for question in questions:
                self._known.setdefault(_wording(question), {}).update(dict.fromkeys(_marks(question), name))

    def dataset_of(self, question: Row) -> str | None:
        alike = self._known and self._known.get(_wording(question))
        return next((alike[mark] for mark in sorted(_marks(question)) if mark in alike), None) if alike else None

    def refuse_any_in(self, training: Iterable[Row], name: str) -> None:
        shared = [(row["question"], dataset) for row in training if (dataset := self.dataset_of(row))]
        if shared:
            datasets = ", ".join(dict.fromkeys(dataset for _, dataset in shared))
            examples = ", ".join(repr(text[:100]) for text, _ in shared[:_SHOWN])
            raise UserError(
                f"The training data {name} shares {len(shared)} of its questions with {datasets}, such as {examples}. "
                "Remove them, or set `overlap: drop` to train without them."
            )
