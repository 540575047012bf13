"""Streams JSON and JSON Lines. Arrow is not used: it would turn an answer such as "1999-01-02" into a timestamp."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

LONGEST_ROW = 2**24
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
"""Numbers keep their spelling."""
_SPACE = re.compile(r"\s*")
_WRAPPERS = ("data", "rows", "records", "examples", "items", "questions")


class _JsonText:
    """A window that moves over a file."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._lines_before = file, "", 0, 0

    def peek(self) -> str:
        """The next character that is no space. The window then holds any row that starts there."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - self._at >= LONGEST_ROW or not (more := self._file.read(LONGEST_ROW)):
                return self._text[self._at : self._at + 1]
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        try:
            value, self._at = DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            ran_out = error.pos > len(self._text) - 8 or error.msg.startswith("Unterminated")
            if ran_out and self._file.read(1):
                raise self.fault(f"a row may have {LONGEST_ROW:,} characters") from error
            self._at = error.pos
            raise self.fault(error.msg) from error
        return value

    def fault(self, message: str) -> json.JSONDecodeError:
        error = json.JSONDecodeError(message, self._text, self._at)
        error.lineno += self._lines_before
        return error


def _unwrapped(value: Any) -> list[Any]:
    """The rows of an object such as {"version": 1, "data": [...]}."""
    if isinstance(value, dict) and "question" not in value:
        inside = [rows for name, rows in value.items() if name.lower() in _WRAPPERS and isinstance(rows, list)]
        if len(inside) == 1:
            return inside[0]
    return [value]


def json_values(file: TextIO) -> Iterator[Any]:
    """The items of an array, or the values of JSON Lines: both go by `.json`."""
    text = _JsonText(file)
    if text.peek() == "{":
        first = text.value()
        yield from [first] if text.peek() else _unwrapped(first)
    while text.peek():
        if not text.skip("["):
            yield text.value()
        elif not text.skip("]"):
            yield text.value()
            while text.skip(","):
                yield text.value()
            if not text.skip("]"):
                raise text.fault("Expecting ',' delimiter")
