"""Reads what a cell holds: text, accepted answers, or passages."""

import ast
import io
import math
import re
import tokenize
import unicodedata
from datetime import date, datetime
from decimal import Decimal
from itertools import pairwise
from typing import Any

from mbt_stages.data.json_text import DECODER
from mbt_stages.files import Row

_QUOTED_ITEMS = re.compile(
    r"""\s*(?:\[\s*\]\s*\Z|[\[{][\s\[({]*(?:array\(|["'].*(?:["'][,:]|[\]}]\s*\Z)))""", re.DOTALL
)
"""It matches a list that was cut short too."""
_YES_OR_NO = {"true": "yes", "false": "no"}
_TITLES = ("title", "wikipedia_title")
_TEXTS = ("text", "paragraph_text", "sentences", "content", "contents", "passage_text", "passage", "paragraph", "body")
_ANSWERS = ("value", "text", "spans", "answer")


def text_of(value: Any, field: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise ValueError(f"`{field}` holds half of a character, as where text was cut inside an emoji")
        return unicodedata.normalize("NFC", value).strip()  # an accent saved apart from its letter would not match
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(f"it has no `{field}`")
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal | date):
        hint = '. From pandas, save it with orient="records"' * (isinstance(value, dict) and "0" in value)
        raise ValueError(f"`{field}` must be text, not {type(value).__name__}{hint}")
    # A column of whole numbers with one gap is saved as floats, and a column of days as times.
    return str(value).removesuffix(" 00:00:00" if isinstance(value, datetime) else ".0" * isinstance(value, float))


def _literal(text: str) -> Any:
    """Python would join the items of a printed NumPy array, which have no commas between them."""
    if re.search(r"""["']\s+["']""", text):
        kinds = [token.type for token in tokenize.generate_tokens(io.StringIO(text).readline) if token.string.strip()]
        if (tokenize.STRING, tokenize.STRING) in pairwise(kinds):
            raise ValueError
    return ast.literal_eval(text)


def unpacked(value: Any, field: str, is_plural: bool = False) -> Any:
    """A list or mapping that was saved as text. `[1, 2]` may be one answer, so it is a list only in a plural field."""
    if not isinstance(value, str):
        return value
    if not (_QUOTED_ITEMS.match(value) or (is_plural and re.fullmatch(r"\s*\[[\d\s.,-]*\]\s*", value))):
        return value
    try:
        return DECODER.decode(value)
    except ValueError:
        try:
            return _literal(value.strip())
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError, MemoryError, RecursionError) as error:
            raise ValueError(
                f"`{field}` looks like a list, but is neither JSON nor Python. "
                "If it was cut short or is a printed array, save the data as JSON Lines or Parquet"
            ) from error


def answers_in(value: Any, field: str) -> list[str]:
    """Of one, of a list, or of a record as in SQuAD and TriviaQA."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return []
    if isinstance(value, bool):
        return ["yes", "true"] if value else ["no", "false"]
    if isinstance(value, dict):
        if not (name := next((name for name in _ANSWERS if name in value), None)):
            raise ValueError(
                f"`{field}` is a record of {', '.join(map(str, list(value)[:5]))}. "
                f"Name the answer in it, as in `columns: {{answer: {field}.{next(iter(value), 'NAME')}}}`"
            )
        value = [value[name], value.get("aliases")]
    if isinstance(value, list | tuple):
        return [answer for item in value for answer in answers_in(item, field)]
    text = text_of(value, field)
    if text.lower() in _YES_OR_NO:  # as a CSV has it
        return [text, _YES_OR_NO[text.lower()]]
    # Scoring drops punctuation, so 1843.0 would not match 1843.
    return [text, text.partition(".")[0]] if re.fullmatch(r"-?\d+\.0+", text) else [text] * bool(text)


def _passage(title: Any, text: Any, field: str) -> Row:
    # HotpotQA's sentences bring their own leading space, and 2Wiki's do not.
    if isinstance(text, list | tuple):
        text = " ".join([part if isinstance(part, str) else text_of(part, field) for part in text])
    title = " ".join(text_of(title or "", field).split())
    return {"title": title, "text": " ".join(text_of(text, field).split())}


def _record(item: Row, field: str, title: str | None, text: str | None) -> tuple[Any, Any]:
    item = {str(name).lower(): value for name, value in item.items()}
    texts = [text.lower()] if text else [name for name in _TEXTS if item.get(name) is not None]
    if len(texts) != 1 or texts[0] not in item or (title and title.lower() not in item):
        raise ValueError(
            f"the passages in `{field}` have the keys {', '.join(list(item)[:8])}. "
            "Say which is which, as in `columns: {title: KEY, text: KEY}`"
        )
    return next((item[name] for name in ([title.lower()] if title else _TITLES) if name in item), None), item[texts[0]]


def passages_in(value: Any, field: str, title: str | None, text: str | None) -> list[Row]:
    """`title` and `text` name the keys of a record, where they are not the usual ones."""
    if value is None:
        return []
    if not isinstance(value, list | tuple | dict):  # it may be a whole document, so its lines are kept
        return [{"title": "", "text": whole}] if (whole := text_of(value, field)) else []
    if isinstance(value, dict):  # the hub saves a list of records as a record of lists
        titles, texts = _record(value, field, title, text)
        if not isinstance(texts, list) or isinstance(titles, str):
            return [_passage(titles, texts, field)]
        if titles is not None and not (isinstance(titles, list) and len(titles) == len(texts)):
            raise ValueError(f"`{field}` does not have a title for each text")
        value = list(zip(titles or [None] * len(texts), texts, strict=True))
    found = []
    for item in value:
        pair = _record(item, field, title, text) if isinstance(item, dict) else item
        pair = pair if isinstance(pair, list | tuple) else (None, pair)
        if len(pair) != 2:
            raise ValueError(f"a passage in `{field}` must be text, a record, or a pair of title and text")
        found.append(_passage(pair[0], pair[1], field))
    return found
