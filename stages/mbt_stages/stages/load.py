"""Loads a dataset, from the hub or from an uploaded file, as a table of questions."""

import heapq
from collections.abc import Iterable
from itertools import count
from typing import Annotated, Literal

from mbt_stages.attempt import Attempt, Stage
from mbt_stages.data_files import read_rows
from mbt_stages.errors import UserError
from mbt_stages.files import Row, write_parquet
from mbt_stages.model import Commit, Repo, Sha256
from mbt_stages.questions import to_questions
from mbt_stages.settings import UNKEYED, Settings, row_seed
from mbt_stages.store import ROWS, Store
from mbt_stages.work import Summary

SMOKE_ROWS, SMOKE_LONGEST = 32, 4
SOURCE_ROWS = "source_rows"


class Source(Settings):
    """A hub commit or an uploaded file."""

    name: Annotated[str, UNKEYED]
    hub: Repo | None = None
    commit: Commit | None = None
    config: str | None = None
    split: str | None = None
    blob: Sha256 | None = None
    suffix: str | None = None


class Load(Source):
    limit: int | None = None
    seed: int | None = None
    smoke: Literal["sample", "whole"] | None = None
    """`sample` keeps a few rows. Every step descends from a load, so either keeps a smoke run's keys apart."""


def sample(questions: Iterable[Row], limit: int, seed: int) -> list[Row]:
    """A seeded sample that does not depend on the file's order. A larger limit keeps the rows of a smaller one."""
    return heapq.nsmallest(limit, questions, key=lambda question: row_seed(seed, question["id"]))


def smoke_sample(questions: Iterable[Row], seed: int) -> list[Row]:
    """The longest questions, which are the ones that overflow a context or a GPU, and then a seeded sample."""
    longest: list[tuple[int, int, Row]] = []
    order = count()

    def rest() -> Iterable[Row]:
        for question in questions:
            size = len(question["question"]) + sum(len(p["title"]) + len(p["text"]) for p in question["passages"])
            heapq.heappush(longest, (size, next(order), question))
            if len(longest) > SMOKE_LONGEST:
                yield heapq.heappop(longest)[2]

    others = sample(rest(), SMOKE_ROWS - SMOKE_LONGEST, seed)
    return [question for *_, question in sorted(longest, reverse=True)] + others


def records_of(source: Source, store: Store) -> Iterable[Row]:
    if source.blob and source.suffix:
        return read_rows(store.blob(source.blob), source.suffix, source.name)
    import datasets
    from huggingface_hub import is_offline_mode, snapshot_download

    assert source.hub
    place = source.hub
    if is_offline_mode():  # `datasets` would look only in a cache of its own, not where `hf download` puts files
        place = snapshot_download(place, repo_type="dataset", revision=source.commit, local_files_only=True)
    try:
        rows: Iterable[Row] = datasets.load_dataset(place, source.config, split=source.split, revision=source.commit)
    except (ValueError, datasets.exceptions.DatasetNotFoundError) as error:
        raise UserError(f"{source.name} could not be loaded. Check its `config` and `split`: {error}") from error
    return rows


def run(settings: Load, attempt: Attempt) -> Summary:
    import pyarrow as pa

    read = count()
    records = (record for record, _ in zip(records_of(settings, attempt.store), read, strict=False))
    questions: Iterable[Row] = to_questions(records, settings.name)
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
    return Summary(rows=rows, metrics={SOURCE_ROWS: next(read)})


STAGE = Stage("load", 1, "plain", Load, run)
