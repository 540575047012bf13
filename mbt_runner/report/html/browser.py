"""The trace browser's data: a flag for every output, and the traces of as many questions as fit."""

import base64
import json
import zlib
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mbt_runner.experiment import CellRecord
from mbt_runner.report.html.outputs import DEGENERATE, LOST, Outputs, rows_of
from mbt_stages.store import ROWS, Store

_TOKENS_A_BYTE = 1.5
"""More than compression fits. It bounds what is read."""
_MOST_QUESTIONS, _LISTED_CHARACTERS = 2000, 200


def _element(name: str, data: Any) -> str:
    """Base64 holds nothing that a browser could take for markup."""
    packed = base64.b64encode(zlib.compress(json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode()))
    return f'<script type="text/plain" id="{name}">{packed.decode()}</script>\n'


def sampling_order(flags: NDArray[np.uint8]) -> list[int]:
    """Seeded. Every other question is one that a row lost or looped on, by turns, so that no filter is left empty."""
    shuffled = np.random.default_rng(0).permutation(flags.shape[1])
    kinds = [
        shuffled[row[shuffled] & kind > 0][:_MOST_QUESTIONS].tolist() for row in flags for kind in (LOST, DEGENERATE)
    ]
    failures = dict.fromkeys(place for turn in zip_longest(*kinds) for place in turn if place is not None)
    mixed = chain.from_iterable(zip_longest(failures, shuffled[:_MOST_QUESTIONS].tolist()))
    return [place for place in dict.fromkeys(mixed) if place is not None][:_MOST_QUESTIONS]


class Browser:
    def __init__(self, store: Store, cells: list[CellRecord]) -> None:
        self._store, finished = store, store.finished()
        self._datasets: dict[str, list[tuple[CellRecord, Outputs]]] = {}
        for cell in cells:
            for name, evaluation in cell.evaluations.items():
                if evaluation.score in finished:
                    self._datasets.setdefault(name, []).append((cell, Outputs(store, evaluation, finished)))

    def elements(self, room: int) -> str:
        """What a small dataset leaves of its share goes to the larger ones."""

        def size(name: str) -> int:
            manifest = self._store.manifest(self._datasets[name][0][1].evaluation.questions)
            return manifest.summary.rows if manifest else 0

        names, parts = list(self._datasets), [_element("datasets", list(self._datasets))]
        for done, name in enumerate(sorted(names, key=size)):
            share = (room - sum(map(len, parts))) // (len(names) - done)
            parts += self._dataset(names.index(name), self._datasets[name], share)
        return "".join(parts)

    def _dataset(self, number: int, rows: list[tuple[CellRecord, Outputs]], room: int) -> list[str]:
        key = rows[0][1].evaluation.questions
        table = pq.ParquetFile(self._store.step(key) / ROWS).read(["id", "answer"])
        flags = np.stack([outputs.flags(table) for _, outputs in rows])
        order = np.array(sampling_order(flags))
        tokens = np.sum([outputs.tokens(table) for _, outputs in rows], axis=0)
        order = order[: np.searchsorted(np.cumsum(tokens[order]), _TOKENS_A_BYTE * room) + 1]
        ids = table["id"].take(order).to_pylist()
        questions = rows_of(self._store, key, ids)
        details = [outputs.details(ids) for _, outputs in rows]

        index: dict[str, Any] = {
            "rows": [{"scale": cell.scale, "method": cell.method, **outputs.basis} for cell, outputs in rows],
            "flags": [(row + ord("a")).astype(np.uint8).tobytes().decode() for row in flags],
        }
        room, listed, parts = room - len(_element("", index)), [], []
        for place, identifier in zip(order.tolist(), ids, strict=True):
            question = questions[identifier]
            part = _element(f"question-{number}-{place}", {**question, "outputs": [own(question) for own in details]})
            entry = [place, question["question"][:_LISTED_CHARACTERS], identifier[:_LISTED_CHARACTERS]]
            if (room := room - len(part) - 2 * len(json.dumps(entry))) < 0:
                break
            parts.append(part)
            listed.append(entry)
        return [_element(f"dataset-{number}", index | {"questions": sorted(listed)}), *parts]
