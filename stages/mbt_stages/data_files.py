"""Reads the records of a user's file, a few at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from mbt_stages.errors import UserError
from mbt_stages.files import Row, read_parquet

FORMATS = (".json", ".jsonl", ".parquet")
_LONGEST_ROW = 2**24
_SPACE = re.compile(r"\s*")


def read_rows(path: Path, suffix: str, name: str) -> Iterator[Row]:
    """The records of a file.

    JSON is not read through Arrow, whose type inference would turn an answer such as "1999-01-02" into a timestamp.
    """
    if suffix not in FORMATS:
        raise UserError(f"{name} is not a supported kind of file. Save it as {', '.join(FORMATS)}.")
    try:
        records = read_parquet(path) if suffix == ".parquet" else _json_values(path)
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


class _JsonText:
    """A window that moves over a file. Numbers keep their spelling."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._lines_before = file, "", 0, 0
        self._decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)

    def peek(self) -> str:
        """The next character that is no space. The window then holds any row that starts there."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - self._at >= _LONGEST_ROW or not (more := self._file.read(_LONGEST_ROW)):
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
            value, self._at = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            ran_out = error.pos > len(self._text) - 8 or error.msg.startswith("Unterminated")
            if ran_out and self._file.read(1):
                raise self.fault(f"a row may have {_LONGEST_ROW:,} characters") from error
            self._at = error.pos
            raise self.fault(error.msg) from error
        return value

    def fault(self, message: str) -> json.JSONDecodeError:
        error = json.JSONDecodeError(message, self._text, self._at)
        error.lineno += self._lines_before
        return error


def _json_values(path: Path) -> Iterator[Any]:
    """The items of an array, or the values of JSON Lines: both go by `.json`."""
    with path.open(encoding="utf-8-sig") as file:
        text = _JsonText(file)
        while text.peek():
            if not text.skip("["):
                yield text.value()
            elif not text.skip("]"):
                yield text.value()
                while text.skip(","):
                    yield text.value()
                if not text.skip("]"):
                    raise text.fault("Expecting ',' delimiter")
