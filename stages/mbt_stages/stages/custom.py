"""Applies a user's function to each row: a filter or a transform of traces, or a metric of outputs."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any, Literal

from mbt_stages.attempt import Attempt, Stage
from mbt_stages.errors import UserError
from mbt_stages.files import Row, read_parquet, schema_of, write_parquet
from mbt_stages.function import Code
from mbt_stages.metrics import Scorer
from mbt_stages.samples import write_samples
from mbt_stages.settings import Settings
from mbt_stages.store import ROWS
from mbt_stages.traces import trace_and_final
from mbt_stages.user_code import call, row_for
from mbt_stages.work import Summary


class Custom(Settings):
    use: Literal["filter", "transform", "metric"]
    code: Code
    scorer: Scorer


def _results(settings: Custom, attempt: Attempt, total: int) -> Iterator[tuple[Row, Any]]:
    for done, (question, output) in enumerate(attempt.with_questions("outputs")):
        attempt.progress(done, total)
        if not output.get("error"):
            yield output, call(settings.code, settings.use, attempt.store, row_for(question, output, settings.scorer))


def run(settings: Custom, attempt: Attempt) -> Summary:
    import pyarrow.parquet as pq

    total, path = attempt.count("outputs"), attempt.output / ROWS
    results = _results(settings, attempt, total)
    if settings.use == "metric":
        rows = [{"id": output["id"], "value": value} for output, value in results]
        write_parquet(path, rows, schema_of({"id": str, "value": float}))
        values = [row["value"] for row in rows if row["value"] is not None]
        dropped = {"no value": len(rows) - len(values)} if len(values) < len(rows) else {}
        return Summary(rows=len(values), dropped=dropped, metrics={"mean": fmean(values)} if values else {})

    def traces() -> Iterator[Row]:
        for output, value in results:
            if settings.use == "transform":
                yield output | {"reasoning": value.strip(), "final": trace_and_final(output)[1], "tokens": None}
            elif value:
                yield output

    kept = write_parquet(path, traces(), pq.read_schema(attempt.store.step(attempt.step.inputs["outputs"]) / ROWS))
    if not kept:
        raise UserError(f"{settings.code} kept none of {total} traces, so there is nothing to train on. Loosen it.")
    write_samples(attempt, ({"Trace": row["reasoning"], "Reply": row["final"]} for row in read_parquet(path)))
    dropped = {f"by {settings.code.function}": total - kept} if kept < total else {}
    bare = sum(not row["reasoning"] for row in read_parquet(path, ["reasoning"])) * (settings.use == "transform")
    return Summary(rows=kept, dropped=dropped, warning=f"left {bare} of {kept} traces with no reasoning" * bool(bare))


STAGE = Stage("custom", 1, "plain", Custom, run)
