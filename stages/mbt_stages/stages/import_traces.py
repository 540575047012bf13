"""Reads traces that were made elsewhere, and joins them to the training questions."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from mbt_stages.answers import END_THINK, THINK, extract_answer, split_reasoning, with_think_tags
from mbt_stages.attempt import Attempt, Stage
from mbt_stages.data.questions import same_text
from mbt_stages.data.records import plain_name
from mbt_stages.data.sources import Source, records_of
from mbt_stages.data.values import text_of
from mbt_stages.errors import UserError, suggest
from mbt_stages.files import Row, schema_of, write_parquet
from mbt_stages.store import ROWS
from mbt_stages.traces import sentences, without_answer
from mbt_stages.work import Summary

_CLOSING_SENTENCES = 2
_BARE_CHANNELS = re.compile(r"\Aanalysis(.*?)assistantfinal", re.DOTALL)
"""gpt-oss's output, where it was saved without its special tokens."""


class ImportTraces(Source):
    column: str
    keep: Literal["first", "all"]
    whole_output: bool
    """The column holds reasoning and answer, as a model wrote them. Otherwise it holds a finished trace."""


def _as_output(record: Row, settings: ImportTraces) -> Row:
    text = text_of(record[plain_name(settings.column)], settings.column)
    reasoning, final = split_reasoning(with_think_tags(_BARE_CHANNELS.sub(rf"\1{END_THINK}", text)))
    cut_off = record.get("finish_reason") == "length" or (THINK in text and END_THINK not in text)
    if settings.whole_output:  # a server's reply has its reasoning in a field of its own
        apart = next((record[name] for name in ("reasoning", "reasoning_content") if record.get(name)), "")
        return {"reasoning": reasoning or text_of(apart, "reasoning"), "final": final, "cut_off": cut_off}
    # A finished trace may have been saved in its training frame, or after the teacher's hidden reasoning.
    is_framed = reasoning and (not final or extract_answer(final) is not None)
    if is_framed and len(sentences(without_answer(final))) > _CLOSING_SENTENCES:
        raise ValueError("it reasons both inside and after `<think>`, so either could be the trace. Keep only one")
    return {"reasoning": "", "final": reasoning if is_framed else final, "cut_off": cut_off}


def _is_usable(output: Row) -> bool:
    return bool(output["final"]) and not output["cut_off"]


def _is_valid(record: Row) -> bool:
    valid = record.get("valid")
    word = "true" if valid is None else str(valid).strip().lower()
    if word not in ("true", "1", "1.0", "false", "0", "0.0"):
        raise ValueError(f"its `valid` is {valid!r}, not true or false")
    return word.startswith(("t", "1"))


class _Questions:
    """Finds the training question that a record is about: by its id, or by its text if it has none."""

    def __init__(self, attempt: Attempt) -> None:
        self.texts = {row["id"]: same_text(row["question"]) for row in attempt.rows("questions", ["id", "question"])}
        self._ids: dict[str, list[str]] = defaultdict(list)
        for identifier, text in self.texts.items():
            self._ids[text].append(identifier)

    def find(self, record: Row) -> str | None:
        metadata = record.get("metadata")
        metadata = json.loads(metadata) if isinstance(metadata, str) and metadata.startswith("{") else metadata
        places = [metadata, record] if isinstance(metadata, dict) else [record]
        ids = [text_of(place[name], name) for place in places for name in ("id", "_id") if place.get(name) is not None]
        text = None if record.get("question") is None else same_text(text_of(record["question"], "question"))
        if ids:
            if text and self.texts.get(ids[0], text) != text:
                raise ValueError(f"its id '{ids[0]}' is that of another question in the training data")
            return ids[0] if ids[0] in self.texts else None
        if not text:
            raise ValueError("it has neither an `id` nor a `question`")
        if len(found := self._ids.get(text, [])) > 1:
            raise ValueError("several training questions have its text, so it needs an `id`")
        return found[0] if found else None


def run(settings: ImportTraces, attempt: Attempt) -> Summary:
    questions, traces = _Questions(attempt), defaultdict[str, list[Row]](list)
    columns: dict[str, None] = {}
    unused = {"invalid": 0, "other_questions": 0}
    for found in records_of(settings, attempt.store.blob):
        record = found.fields
        columns |= dict.fromkeys(record)
        try:
            if (identifier := questions.find(record)) is None:
                unused["other_questions"] += 1
            elif not _is_valid(record) or record.get(plain_name(settings.column)) is None:
                unused["invalid"] += 1
            elif settings.keep == "all":
                traces[identifier].append(_as_output(record, settings))
            elif not any(map(_is_usable, traces[identifier])):
                traces[identifier] = [_as_output(record, settings)]
        except ValueError as error:
            raise UserError(f"{found.place}: {error}. Mend or remove the row.") from error
    if not columns:
        raise UserError(f"{settings.name} has no rows. Check the file, or the dataset's `split`.")
    if plain_name(settings.column) not in columns:
        hint = suggest(settings.column, columns)
        raise UserError(f"{settings.name} has no column '{settings.column}'. Name the traces' `column`. {hint}")
    if not traces:
        raise UserError(
            f"{settings.name} has no valid trace for any training question: {unused['other_questions']} rows are about "
            f"other questions, and {unused['invalid']} are not valid. Check `train`, and the rows' ids."
        )

    def rows() -> Iterator[Row]:
        for identifier in questions.texts:
            yield from ({"id": identifier, **trace} for trace in traces.get(identifier, ()))

    schema = schema_of({"id": str, "reasoning": str, "final": str, "cut_off": bool, "error": str})
    lacking = len(questions.texts) - len(traces)
    count = write_parquet(attempt.output / ROWS, rows(), schema)
    return Summary(rows=count, dropped={"no valid trace": lacking} if lacking else {}, metrics=unused)


STAGE = Stage("import", 1, "plain", ImportTraces, run)
