"""The columns that a table can have."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from mbt_stages.files import Row


@dataclass(frozen=True)
class Metric:
    title: str
    decimals: int
    source: Literal["score", "judge"]
    """The step whose rows it reads."""
    compute: Callable[[list[Row]], float]
    against_base: bool = False
    """It is the AES of what `compute` gives."""


def _percent(share: Callable[[Row], float]) -> Callable[[list[Row]], float]:
    return lambda rows: 100 * fmean(map(share, rows))


_em = _percent(lambda row: row["em"])
_f1 = _percent(lambda row: row["f1"])
_llm = _percent(lambda row: row["verdict"] == "correct")

METRICS = {
    "em": Metric("EM", 2, "score", _em),
    "f1": Metric("F1", 2, "score", _f1),
    "llm": Metric("LLM", 2, "judge", _llm),
    "no_answer": Metric("No answer", 2, "score", _percent(lambda row: row["prediction"] is None)),
    "degen": Metric("Degen", 0, "score", lambda rows: sum(row["degenerate"] for row in rows)),
    "len": Metric("Len", 0, "score", lambda rows: fmean(row["tokens"] for row in rows)),
    "aes_em": Metric("AES EM", 2, "score", _em, against_base=True),
    "aes_f1": Metric("AES F1", 2, "score", _f1, against_base=True),
    "aes_llm": Metric("AES LLM", 2, "judge", _llm, against_base=True),
}
