"""Reads rows of HotpotQA, MuSiQue and 2Wiki, in their original and hub layouts, as questions."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mbt_stages.errors import UserError
from mbt_stages.files import Row, read_parquet

FORMATS = (".json", ".jsonl", ".parquet")


def read_rows(path: Path, suffix: str, name: str) -> Iterator[Row]:
    """The records of a file.

    JSON is not read through Arrow, whose type inference would turn an answer such as "1999-01-02" into a timestamp.
    """
    if suffix not in FORMATS:
        raise UserError(f"{name} is not a supported kind of file. Save it as {', '.join(FORMATS)}.")
    try:
        records = read_parquet(path) if suffix == ".parquet" else _json_values(path.read_text("utf-8-sig"))
        for number, record in enumerate(records, 1):
            if not isinstance(record, dict):
                raise UserError(f"{name}, row {number}: expected an object with named fields.")
            yield record
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}). Mend or remove it.") from error
    except ValueError as error:
        raise UserError(f"{name} could not be read: {error}") from error


def _json_values(text: str) -> Iterator[Any]:
    """The items of an array, or the values of JSON Lines: both go by `.json`. Numbers keep their spelling."""
    decoder, position = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None), 0
    while position < len(text):
        if text[position].isspace():
            position += 1
            continue
        value, position = decoder.raw_decode(text, position)
        yield from value if isinstance(value, list) else [value]


def text_of(value: Any, field: str) -> str:
    if value is None:
        raise ValueError(f"it has no `{field}`")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"`{field}` must be text, not {type(value).__name__}")
    return str(value).strip()


def gold_of(record: Row) -> tuple[str, list[str]]:
    """The answer and its aliases."""
    aliases = record.get("answer_aliases") or record.get("aliases") or []
    if not isinstance(aliases, list):
        raise ValueError("the aliases must be a list")
    return text_of(record.get("answer"), "answer"), [text_of(alias, "aliases") for alias in aliases]


def _passages(record: Row) -> list[Row]:
    context = record.get("context")
    try:
        if record.get("paragraphs") is not None:
            pairs = [(p["title"], p["paragraph_text"]) for p in record["paragraphs"]]
        elif isinstance(context, dict):
            pairs = list(zip(context["title"], context["sentences"], strict=True))
        elif isinstance(context, list) and all(isinstance(pair, list) for pair in context):
            pairs = [(title, sentences) for title, sentences in context]
        else:
            raise TypeError
        return [{"title": _one_line(title), "text": _one_line(text)} for title, text in pairs]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            "its passages are in no known layout. Give `context` as [[title, [sentence, ...]], ...] or as "
            "{title: [...], sentences: [[...]]}, or `paragraphs` as [{title, paragraph_text}, ...]"
        ) from error


def _one_line(text: str | list[str]) -> str:
    # HotpotQA's sentences bring their own leading space, and 2Wiki's do not.
    return " ".join((text if isinstance(text, str) else " ".join(text)).split())


def to_questions(records: Iterable[Row], name: str) -> Iterator[Row]:
    """Rows of `id, question, answer, aliases, passages`."""
    seen: dict[str, int] = {}
    for number, record in enumerate(records, 1):
        try:
            identifier = text_of(record.get("id", record.get("_id")), "id")
            question, (answer, aliases) = text_of(record.get("question"), "question"), gold_of(record)
            if not (question and answer):
                raise ValueError(f"its `{'answer' if question else 'question'}` is empty")
            if seen.setdefault(identifier, number) != number:
                raise ValueError(f"its id '{identifier}' is also that of row {seen[identifier]}")
            passages = _passages(record)
        except ValueError as error:
            raise UserError(f"{name}, row {number}: {error}. Mend or remove the row.") from error
        yield {"id": identifier, "question": question, "answer": answer, "aliases": aliases, "passages": passages}
    if not seen:
        raise UserError(f"{name} has no rows. Check the file, or the dataset's `split`.")
