"""Reads rows of HotpotQA, MuSiQue and 2Wiki, in their original and hub layouts, as questions."""

from collections.abc import Iterable, Iterator
from typing import Any

from mbt_stages.errors import UserError
from mbt_stages.files import Row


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
