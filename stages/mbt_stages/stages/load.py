"""Loads a dataset, from the hub or from an uploaded file, as a table of questions."""

import heapq
from collections.abc import Iterable
from typing import Annotated

from mbt_stages.attempt import Attempt, Stage
from mbt_stages.errors import UserError
from mbt_stages.files import Row, write_parquet
from mbt_stages.model import Sha256
from mbt_stages.questions import read_rows, to_questions
from mbt_stages.settings import UNKEYED, Settings, row_seed
from mbt_stages.store import ROWS
from mbt_stages.work import Summary


class Load(Settings):
    name: Annotated[str, UNKEYED]
    hub: str | None = None
    commit: str | None = None
    config: str | None = None
    split: str | None = None
    blob: Sha256 | None = None
    suffix: str | None = None
    limit: int | None = None
    seed: int | None = None


def sample(questions: Iterable[Row], limit: int, seed: int) -> list[Row]:
    """A seeded sample that does not depend on the file's order. A larger limit keeps the rows of a smaller one."""
    return heapq.nsmallest(limit, questions, key=lambda question: row_seed(seed, question["id"]))


def _from_hub(settings: Load) -> Iterable[Row]:
    import datasets

    try:
        rows: Iterable[Row] = datasets.load_dataset(
            settings.hub, settings.config, split=settings.split, revision=settings.commit
        )
    except (ValueError, datasets.exceptions.DatasetNotFoundError) as error:
        raise UserError(f"{settings.name} could not be loaded. Check its `config` and `split`: {error}") from error
    return rows


def run(settings: Load, attempt: Attempt) -> Summary:
    import pyarrow as pa

    if settings.blob and settings.suffix:
        records: Iterable[Row] = read_rows(attempt.store.blob(settings.blob), settings.suffix, settings.name)
    else:
        records = _from_hub(settings)
    questions: Iterable[Row] = to_questions(records, settings.name)
    if settings.limit:
        questions = sample(questions, settings.limit, settings.seed or 0)
    text = pa.string()
    passages = pa.list_(pa.struct({"title": text, "text": text}))
    schema = pa.schema({"id": text, "question": text, "answer": text, "aliases": pa.list_(text), "passages": passages})
    return Summary(rows=write_parquet(attempt.output / ROWS, questions, schema))


STAGE = Stage("load", 1, "plain", Load, run)
