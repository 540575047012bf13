"""One cell's outputs on one dataset, as the trace browser shows them."""

import json
from collections.abc import Callable, Collection, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mbt_runner.experiment import Evaluation
from mbt_stages.files import Row
from mbt_stages.metrics import mentions_answer
from mbt_stages.store import ROWS, Store
from mbt_stages.traces import paragraphs, trace_and_final

RIGHT, LOST, DEGENERATE, UNKNOWN = 1, 2, 4, 8
"""Bits of a question's flag, which page.js reads too."""
_REACHED = r'"reached"\s*:\s*[1-9]'
_SHOWN = ("output", "score", "rrp", "mqi")
_CLOSED = ("yes", "no")
"""Nearly every trace has these as a substring."""


def rows_of(store: Store, key: str, ids: Collection[str]) -> dict[str, Row]:
    """It stops reading once it has them all."""
    found: dict[str, Row] = {}
    wanted = pa.array(ids, pa.string())
    with pq.ParquetFile(store.step(key) / ROWS) as file:
        for batch in file.iter_batches(1024):
            found |= {row["id"]: row for row in batch.filter(pc.is_in(batch["id"], wanted)).to_pylist()}
            if len(found) == len(ids):
                break
    return found


def _is_true(column: Any) -> NDArray[np.bool_]:
    return np.asarray(pc.fill_null(column.cast(pa.bool_()), False))


@dataclass
class Outputs:
    store: Store
    evaluation: Evaluation
    finished: Set[str]

    def __post_init__(self) -> None:
        self._judges: dict[str, str] = {
            name: key for name, key in self.evaluation.judges.items() if key in self.finished
        }

    @property
    def basis(self) -> dict[str, str | bool]:
        """What decides that an output is right, and that it had the answer."""
        had = "judge" if self._judges.keys() & {"inclusion", "rrp"} else "text"
        right = "judge" if "answer" in self._judges else "em"
        return {"right": right, "had": had, "is_labelled": "rrp" in self.evaluation.judges}

    def _column(self, key: str, name: str, questions: pa.Table) -> Any:
        table = pq.ParquetFile(self.store.step(key) / ROWS).read(["id", name])
        return table[name].take(pc.index_in(questions["id"], table["id"]))

    def tokens(self, questions: pa.Table) -> NDArray[np.int64]:
        return np.asarray(pc.fill_null(self._column(self.evaluation.score, "tokens", questions), 0), np.int64)

    def flags(self, questions: pa.Table) -> NDArray[np.uint8]:
        score, judges = self.evaluation.score, self._judges
        if "answer" in judges:
            right = pc.equal(self._column(judges["answer"], "verdict", questions), "correct")
        else:
            right = self._column(score, "em", questions)
        if "inclusion" in judges:
            had = _is_true(self._column(judges["inclusion"], "included", questions))
        elif "rrp" in judges:
            had = _is_true(pc.match_substring_regex(self._column(judges["rrp"], "reply", questions), _REACHED))
        else:
            is_closed = _is_true(pc.is_in(pc.utf8_lower(questions["answer"]), pa.array(_CLOSED)))
            had = _is_true(self._column(score, "substring", questions)) & ~is_closed
        known, right = _is_true(pc.is_valid(right)), _is_true(right)
        degenerate = _is_true(self._column(score, "degenerate", questions))
        flags = RIGHT * right + LOST * (had & known & ~right) + DEGENERATE * degenerate + UNKNOWN * ~known
        return np.asarray(flags, np.uint8)

    def details(self, ids: Collection[str]) -> Callable[[Row], Row]:
        """Reads these questions' rows, and returns what lays one out."""
        keys = {"output": self.evaluation.outputs, "score": self.evaluation.score, **self._judges}
        read = {name: rows_of(self.store, key, ids) for name, key in keys.items() if name in _SHOWN}
        return lambda question: _detail(question, {name: rows.get(question["id"], {}) for name, rows in read.items()})


def _detail(question: Row, rows: dict[str, Row]) -> Row:
    output, rrp = rows["output"], rows.get("rrp")
    trace, final = trace_and_final(output)
    parts = paragraphs(trace)
    shown = {"paragraphs": parts, "final": final, **{name: output[name] for name in ("tokens", "cut_off", "error")}}
    shown |= {"prediction": rows["score"].get("prediction"), "level": rows.get("mqi", {}).get("level")}
    if rrp and not rrp["error"]:
        reply = json.loads(rrp["reply"])
        return shown | {"labels": [reply[f"p{n}"] for n in range(1, len(parts) + 1)], "reached": reply["reached"]}
    mentions = (n for n, part in enumerate(parts, 1) if mentions_answer(part, question["answer"], question["aliases"]))
    return shown | {"reached": 0 if question["answer"].lower() in _CLOSED else next(mentions, 0)}
