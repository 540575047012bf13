"""Reads records as questions: `id, question, answer, aliases, passages`."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from mbt_stages.data.layout import Columns, Layout, layout_of, refuse_unread_passages, value_at
from mbt_stages.data.records import Record
from mbt_stages.data.values import answers_in, passages_in, text_of, unpacked
from mbt_stages.errors import UserError
from mbt_stages.files import Row
from mbt_stages.settings import digest

_FAULTS_SHOWN = 10
_DIVIDER = re.compile(r"[|;\n]|,(?!\d)")


def same_text(text: str) -> str:
    """Equal for texts that differ only in case and spacing."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


def _cell(fields: Row, column: str) -> Any:
    with suppress(KeyError):
        return value_at(fields, column)
    return None


def _answers(fields: Row, column: str, separator: str | None) -> list[str]:
    value, is_plural = _cell(fields, column), column.lower().endswith(("answers", "aliases"))
    if isinstance(value, str) and separator is not None:
        return answers_in(value.split(separator) if separator else value, column)
    value = unpacked(value, column, is_plural)
    if isinstance(value, str) and is_plural and (divider := _DIVIDER.search(value.strip())):
        mark = divider[0].replace("\n", r"\n")
        raise ValueError(
            f"`{column}` may be one answer or several. Write it as a JSON list, or give the dataset "
            f'`columns: {{separator: "{mark}"}}` for several or `columns: {{separator: ""}}` for one'
        )
    return answers_in(value, column)


def gold_of(fields: Row, answer: list[str], aliases: list[str], separator: str | None = None) -> tuple[str, list[str]]:
    """The answer and its aliases, from these columns."""
    first, others = (
        [text for name in names for text in _answers(fields, name, separator)] for names in (answer, aliases)
    )
    if not first:
        raise ValueError("it has no answer")
    return first[0], list(dict.fromkeys(first + others))[1:]


def _question(fields: Row, layout: Layout, columns: Columns) -> Row:
    text = "\n".join(text_of(_cell(fields, name), name) for name in layout["question"]).strip()
    if not text:
        raise ValueError("it has no question")
    answer, aliases = gold_of(fields, layout["answer"], layout["aliases"], columns.separator)
    passages = []
    for name in layout["passages"]:
        value = unpacked(_cell(fields, name), name)
        passages += passages_in(value, name, columns.title, columns.text)
        if columns.title and isinstance(value, str) and value.strip():
            passages[-1]["title"] = text_of(_cell(fields, columns.title), columns.title)
    identifier = "-".join(text_of(_cell(fields, name), name) for name in layout["id"]) or digest(text, passages)[:16]
    return {"id": identifier, "question": text, "answer": answer, "aliases": aliases, "passages": passages}


def to_questions(records: Iterable[Record], name: str, columns: Columns | None = None) -> Iterator[Row]:
    """A bad row does not end the reading, so that several can be named at once. It is raised at the end."""
    given, faults = columns or Columns(), list[str]()
    layouts: dict[tuple[tuple[str, bool], ...], Layout] = {}
    seen: dict[str, int] = {}
    try:
        for record in records:
            if (shape := tuple((key, value is None) for key, value in record.fields.items())) not in layouts:
                layouts[shape] = layout_of(record, given, next(iter(layouts.values()), None))
            layout = layouts[shape]
            try:
                question = _question(record.fields, layout, given)
                if (earlier := seen.get(question["id"])) is not None:
                    same = f"id '{question['id']}' is" if layout["id"] else "question and passages are"
                    raise ValueError(f"its {same} the same as in row {earlier}")
            except ValueError as error:
                faults.append(f"{record.place}: {error}.")
                if len(faults) == _FAULTS_SHOWN or "columns:" in str(error):
                    break
                continue
            if not layout["passages"] and given.passages is None:
                refuse_unread_passages(record, layout)
            seen[question["id"]] = record.number
            yield question
    except UserError as error:
        raise UserError("\n".join([*faults, str(error)])) from error
    if faults:
        raise UserError("\n".join(faults) + " Mend or remove such rows." * ("columns:" not in faults[-1]))
    if not seen:
        raise UserError(f"{name} has no rows. Check the file, or the dataset's `split`.")
