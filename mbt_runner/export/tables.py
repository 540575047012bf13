"""A cell's training traces and per-question results, each beside its question."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mbt_runner.experiment import Evaluation
from mbt_stages.answers import END_THINK, THINK
from mbt_stages.files import Row, read_parquet, schema_of, write_parquet
from mbt_stages.traces import trace_and_final

Fetch = Callable[[str], Path]
"""Gives a local copy of a finished step's rows."""
_ASKED = ["id", "question", "answer", "aliases"]


def _joined(table: pa.Table, other: pa.Table, names: dict[str, str]) -> pa.Table:
    places = pc.index_in(table["id"], other["id"])
    for column, name in names.items():
        table = table.append_column(name, other[column].take(places))
    return table


def write_results(path: Path, evaluation: Evaluation, finished: set[str], fetch: Fetch) -> None:
    """One row for each question. A step that left it out gives it nulls."""
    table = pq.read_table(fetch(evaluation.questions), columns=_ASKED)
    for role, key in [("", evaluation.outputs), ("score", evaluation.score), *evaluation.judges.items()]:
        if key in finished:
            other = pq.read_table(fetch(key))
            names = {name: name for name in other.column_names if name not in ("id", "request")}
            if role in evaluation.judges:  # RRP's labels are in its reply
                names |= {name: f"{role}_{name}" for name in ("reply", "error")}
            table = _joined(table, other, {old: new for old, new in names.items() if new not in table.column_names})
    for name, key in evaluation.own.items():
        if key in finished:
            table = _joined(table, pq.read_table(fetch(key)), {"value": f"own_{name}"})
    pq.write_table(table, path, compression="zstd")


def write_traces(path: Path, questions: str, traces: str, fetch: Fetch) -> None:
    """In the layout that an entry's `traces` reads."""
    asked = {row["id"]: row for row in read_parquet(fetch(questions), _ASKED)}
    source = fetch(traces)

    def rows() -> Iterator[Row]:
        for row in read_parquet(source):
            trace, final = trace_and_final(row)
            response = f"{THINK}\n{trace}\n{END_THINK}\n\n{final}"
            yield {**asked[row["id"]], "trace": trace, "response": response, "ratio": row.get("ratio")}

    columns = {**dict.fromkeys(_ASKED, str), "aliases": list[str], "trace": str, "response": str}
    write_parquet(
        path, rows(), schema_of(columns | ({"ratio": float} if "ratio" in pq.read_schema(source).names else {}))
    )
