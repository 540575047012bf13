"""Loads a dataset, from the hub or from an uploaded file, as a table of questions."""

import heapq
from collections.abc import Iterable
from itertools import count
from typing import Literal

from mbt_stages.attempt import Attempt, Stage
from mbt_stages.data.layout import Columns
from mbt_stages.data.overlap import HeldOut
from mbt_stages.data.questions import to_questions
from mbt_stages.data.sources import Source, records_of
from mbt_stages.errors import UserError
from mbt_stages.files import Row, write_parquet
from mbt_stages.settings import row_seed
from mbt_stages.store import ROWS
from mbt_stages.work import Summary

SMOKE_ROWS, SMOKE_LONGEST = 32, 4
SOURCE_ROWS = "source_rows"
WITHOUT = "without"
"""Starts the role of each input whose questions are left out."""


class Load(Source):
    columns: Columns | None = None
    limit: int | None = None
    seed: int | None = None
    smoke: Literal["sample", "whole"] | None = None
    """`sample` keeps a few rows. Every step descends from a load, so either keeps a smoke run's keys apart."""


def size_of(question: Row) -> int:
    return len(question["question"]) + sum(len(p["title"]) + len(p["text"]) for p in question["passages"])


def sample(questions: Iterable[Row], limit: int, seed: int) -> list[Row]:
    """A seeded sample that does not depend on the file's order. A larger limit keeps the rows of a smaller one."""
    return heapq.nsmallest(limit, questions, key=lambda question: row_seed(seed, question["id"]))


def smoke_sample(questions: Iterable[Row], seed: int) -> list[Row]:
    """The longest questions, which are the ones that overflow a context or a GPU, and then a seeded sample."""
    longest: list[tuple[int, int, Row]] = []
    order = count()

    def rest() -> Iterable[Row]:
        for question in questions:
            heapq.heappush(longest, (size_of(question), next(order), question))
            if len(longest) > SMOKE_LONGEST:
                yield heapq.heappop(longest)[2]

    others = sample(rest(), SMOKE_ROWS - SMOKE_LONGEST, seed)
    return [question for *_, question in sorted(longest, reverse=True)] + others


def run(settings: Load, attempt: Attempt) -> Summary:
    import pyarrow as pa

    total = shared = bare = 0
    held_out = HeldOut({role: attempt.rows(role) for role in attempt.step.inputs if role.startswith(WITHOUT)})

    def own() -> Iterable[Row]:
        nonlocal total, shared, bare
        records = records_of(settings, attempt.store.blob)
        for question in to_questions(records, settings.name, settings.columns):
            total += 1
            bare += not question["passages"]
            if held_out.dataset_of(question):
                shared += 1
            else:
                yield question

    questions = own()
    if settings.limit:
        questions = sample(questions, settings.limit, settings.seed or 0)
    if "among" in attempt.step.inputs:
        wanted = {row["id"] for row in attempt.rows("among", ["id"])}
        questions = (question for question in questions if question["id"] in wanted)
    if settings.smoke == "sample":
        questions = smoke_sample(questions, settings.seed or 0)
    text = pa.string()
    passages = pa.list_(pa.struct({"title": text, "text": text}))
    schema = pa.schema({"id": text, "question": text, "answer": text, "aliases": pa.list_(text), "passages": passages})
    rows = write_parquet(attempt.output / ROWS, questions, schema)
    if shared and not rows:
        raise UserError(f"Every question of {settings.name} is in the evaluation data too. Train on others.")
    return Summary(
        rows=rows,
        dropped={"also evaluated on": shared} if shared else {},
        metrics={SOURCE_ROWS: total},
        warning=f"has no passages for {bare} of {total} questions" if 0 < bare < total else "",
    )


STAGE = Stage("load", 2, "plain", Load, run)
