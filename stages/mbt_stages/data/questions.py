"""Reads records as questions: `id, question, answer, aliases, passages`."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from mbt_stages.data.layout import Columns, Layout, has, layout_of, refuse_unread_passages, value_at
from mbt_stages.data.records import Record
from mbt_stages.data.values import answers_in, passages_in, text_of, unpacked
from mbt_stages.errors import UserError
from mbt_stages.files import Row
from mbt_stages.settings import digest

_FAULTS_SHOWN = 10
_COMMA = r",(?!\d{3}\b)"
_DIVIDER, _BAR = re.compile(rf"([|;\n]|{_COMMA})"), re.compile(r"\A[^|]*\w(\|)\w")


def same_text(text: str) -> str:
    """Equal for texts that differ only in case and spacing."""
    return " ".join(text.lower().split())


def _cell(fields: Row, column: str) -> Any:
    with suppress(KeyError):
        return value_at(fields, column)
    return None


def _is_plural(column: str) -> bool:
    return column.lower().endswith(("answers", "aliases"))


def _answers(fields: Row, column: str, separator: str | None, is_whole: bool) -> list[str]:
    value = _cell(fields, column)
    if separator == "" or not isinstance(value := unpacked(value, column, _is_plural(column)), str) or is_whole:
        return answers_in(value, column)
    if separator:
        return answers_in(re.split(_COMMA if separator == "," else re.escape(separator), value), column)
    if divider := (_DIVIDER if _is_plural(column) else _BAR).search(value.strip()):
        mark = divider[1].replace("\n", r"\n")
        raise ValueError(
            f"`{column}` may be one answer or several. Write it as a JSON list, or give the dataset "
            f'`columns: {{separator: "{mark}"}}` for several or `columns: {{separator: ""}}` for one'
        )
    return answers_in(value, column)


def gold_of(fields: Row, answer: list[str], aliases: list[str], separator: str | None = None) -> tuple[str, list[str]]:
    """The answer and its aliases, from these columns."""
    # A row with aliases or lists has a place for several answers, so a column named for one holds one.
    has_room = any(has(fields, name) for name in aliases) or (
        not separator and any(isinstance(cell, list | dict) for cell in fields.values())
    )
    first = [text for name in answer for text in _answers(fields, name, separator, has_room and not _is_plural(name))]
    others = [text for name in aliases for text in _answers(fields, name, separator, False)]
    if not first:
        raise ValueError("it has no answer")
    return first[0], list(dict.fromkeys(first + others))[1:]


def _passages(fields: Row, column: str, given: Columns) -> list[Row]:
    """Those that are plain text take their titles from a column beside them."""
    value = unpacked(_cell(fields, column), column)
    found = passages_in(value, column, given.title, given.text)
    if not found or not isinstance(value[0] if isinstance(value, list) else value, str):
        return found
    number = re.sub(r"^.*?(?=_?\d*$)", "", column)
    name = given.title or ("titles" if "titles" in fields else f"title{number}")
    if given.title and not has(fields, name):
        raise ValueError(f"it has no `{name}` for `columns: {{title: ...}}`")
    titles = unpacked(_cell(fields, name), name) or ""
    titles = titles if isinstance(titles, list) else [titles] * len(found)
    if len(titles) != len(found):
        raise ValueError(f"`{name}` does not have a title for each passage")
    return [passage | {"title": text_of(title or "", name)} for passage, title in zip(found, titles, strict=True)]


def _question(fields: Row, layout: Layout, columns: Columns) -> Row:
    text = "\n".join(text_of(_cell(fields, name), name) for name in layout["question"]).strip()
    if not text:
        raise ValueError("it has no question")
    answer, aliases = gold_of(fields, layout["answer"], layout["aliases"], columns.separator)
    passages = [passage for name in layout["passages"] for passage in _passages(fields, name, columns)]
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
            if given.passages is None:
                refuse_unread_passages(record, layout, question["passages"])
            seen[question["id"]] = record.number
            yield question
    except UserError as error:
        raise UserError("\n".join([*faults, str(error)])) from error
    if faults:
        raise UserError("\n".join(faults) + " Mend or remove such rows." * ("columns:" not in faults[-1]))
    if not seen:
        raise UserError(f"{name} has no rows. Check the file, or the dataset's `split`.")
