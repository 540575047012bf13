"""Decides which column holds what. Where a file leaves a doubt, it says which mapping to write."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from mbt_stages.data.records import Record, plain_name
from mbt_stages.errors import UserError, suggest
from mbt_stages.files import Row
from mbt_stages.settings import Settings, one_or_more

Role = Literal["id", "question", "answer", "aliases", "passages"]
Layout = dict[Role, list[str]]
_Names = Annotated[list[str], one_or_more(str)]

# The usual names for each, and names that count only where none of those is there.
_KNOWN: dict[Role, tuple[str, str]] = {
    "id": ("id", "_id qid question_id uid"),
    "question": ("question", "query question_text problem input instruction prompt"),
    "answer": (
        "answer answers gold_answer gold_answers golden_answers possible_answers answers_objects",
        "ground_truth final_answer correct_answer target gold",
    ),
    "aliases": ("aliases answer_aliases", ""),
    "passages": ("context contexts paragraphs passage passages document documents docs ctxs", "metadata.context"),
}
_NUMBERED = re.compile(r"(?:passage|context|document|doc|paragraph)_?\d+")
_NO_PASSAGES = re.compile(r"question_decomposition|decomposition|\w*prediction|response")
_PROSE = re.compile(r"(?:\S+\s+){5}\S|[^\x00-\u0dff]{12}")
"""Six words, or a run of a script that has no spaces."""
_MORE_ANSWERS = re.compile(r"answer_?\d+")


class Columns(Settings):
    """Names the columns of a dataset. `a.b` is the field `b` of the record in `a`, and `[]` is none."""

    id: _Names | None = None
    """With none, the id is a hash of the question and its passages."""
    question: Annotated[_Names, Field(min_length=1)] | None = None
    """Several columns are joined, each on a line of its own."""
    answer: Annotated[_Names, Field(min_length=1)] | None = None
    """Of several answers, the first is the gold one and the others are aliases."""
    aliases: _Names | None = None
    """Other accepted answers."""
    passages: _Names | None = None
    """One column or several."""
    title: str | None = None
    """The key of a passage's title in its record. For a passage of plain text, the column of its title."""
    text: str | None = None
    """The key of a passage's text in its record."""
    separator: str | None = None
    """Divides the answers in one cell. `""` says that a cell is one answer, whatever it looks like."""


def value_at(fields: Row, column: str) -> Any:
    """Raises `KeyError` where there is no such column."""
    if (name := plain_name(column)) in fields:
        return fields[name]
    outer, _, inner = column.partition(".")
    if not (inner and isinstance(record := fields.get(plain_name(outer)), dict)):
        raise KeyError(column)
    return value_at({plain_name(key): value for key, value in record.items()}, inner)


def has(fields: Row, column: str) -> bool:
    try:
        value_at(fields, column)
    except KeyError:
        return False
    return True


def _is_prose(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_prose, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_PROSE.search(value[:200]))


def _recognised(role: Role, record: Record, first: Layout | None) -> list[str]:
    fields, (usual, others) = record.fields, _KNOWN[role]
    if role == "passages" and (numbered := [name for name in fields if _NUMBERED.fullmatch(name)]):
        found = [*filter(fields.__contains__, usual.split()), numbered[0]]
        if len(found) == 1:
            return numbered
    else:
        # A later row that lacks its answer must not fall back on some other column.
        spare = [name for name in others.split() if first is None or role == "id" or name in first[role]]
        found = [name for name in usual.split() if name in fields] or [name for name in spare if has(fields, name)]
    found = [name for name in found if value_at(fields, name) is not None] or found[:1]
    if len(found) > 1 and role in ("question", "answer", "passages"):
        raise UserError(
            f"{record.place}: {' and '.join(f'`{name}`' for name in found)} could each be the {role}. "
            f"Give the dataset `columns: {{{role}: {found[0]}}}`, or name the other."
        )
    return found if role == "aliases" else found[:1]


def layout_of(record: Record, given: Columns, first: Layout | None = None) -> Layout:
    """`first` is that of the file's first row."""
    layout: Layout = {}
    taken = {plain_name(name) for role in _KNOWN for name in getattr(given, role) or ()}
    free = record._replace(fields={name: value for name, value in record.fields.items() if name not in taken})
    for role in _KNOWN:
        layout[role] = _recognised(role, free, first) if (named := getattr(given, role)) is None else named
        for name in layout[role] if first is None else ():
            if not has(record.fields, name):
                hint = suggest(name, record.fields)
                raise UserError(f"{record.place}: `columns` names '{name}' for the {role}, which it lacks. {hint}")
    if first is None and (lacking := [role for role in ("question", "answer") if not layout[role]]):
        mapping = ", ".join(f"{role}: NAME" for role in lacking)
        names = ", ".join(name[:30] for name in list(record.fields)[:20])
        raise UserError(
            f"{record.place}: no column is named like the {' or the '.join(lacking)}. Its columns are: {names}. "
            f"If those are its names, give the dataset `columns: {{{mapping}}}`. "
            "If not, give each question a row of its own, and start the file with a row of names if it is a table."
        )
    if given.aliases is None and (more := [name for name in free.fields if _MORE_ANSWERS.fullmatch(name)]):
        raise UserError(
            f"{record.place}: `{more[0]}` may be another right answer. "
            f"Give the dataset `columns: {{aliases: [{', '.join(more)}]}}`, or `columns: {{aliases: []}}` if not."
        )
    return layout


def refuse_unread_passages(record: Record, layout: Layout, passages: list[Row]) -> None:
    """Without them a run would succeed, on questions that cannot be answered."""
    if _is_prose(passages):
        return
    used = {plain_name(part) for names in layout.values() for name in names for part in (name, name.partition(".")[0])}
    usual = f"[{', '.join(layout['passages'])}]"
    for name, value in record.fields.items():
        if name not in used and not _NO_PASSAGES.fullmatch(name) and "title" not in name and _is_prose(value):
            raise UserError(
                f"{record.place}: it has little or nothing named like passages, but `{name}` may hold them. "
                f"Give the dataset `columns: {{passages: {name}}}`, or `columns: {{passages: {usual}}}` if it does not."
            )
