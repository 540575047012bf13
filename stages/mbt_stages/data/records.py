"""Reads the records of a file, a few at a time."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mbt_stages.data.delimited import delimited_rows
from mbt_stages.data.json_text import json_values
from mbt_stages.errors import UserError
from mbt_stages.files import Row, read_parquet

_TEXT = (".json", ".jsonl", ".csv", ".tsv")
FORMATS = (*_TEXT, ".parquet", *(f"{suffix}.gz" for suffix in _TEXT))
UNREAD = "this kind of file is not read. Save it as .json, .jsonl, .csv, .tsv or .parquet."


class Record(NamedTuple):
    source: str
    number: int
    fields: Row
    """By `plain_name`."""

    @property
    def place(self) -> str:
        return f"{self.source}, row {self.number}"


def format_of(name: str) -> str:
    """One of `FORMATS`, or nothing."""
    return next((suffix for suffix in FORMATS if name.lower().endswith(suffix)), "")


@lru_cache(1024)
def plain_name(column: str) -> str:
    """`Gold Answer`, `goldAnswer` and `gold_answer` are one name."""
    return re.sub(r"[\s-]+|(?<=[a-z]{2})(?=[A-Z][a-z])", "_", column.strip()).lower()


def as_records(rows: Iterable[tuple[int, Any]], source: str) -> Iterator[Record]:
    for number, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{source}, row {number}: expected an object with named fields.")
        record = Record(source, number, {plain_name(name): value for name, value in row.items()})
        if len(record.fields) < len(row):
            raise UserError(f"{record.place}: two of its columns differ only in case or spacing. Rename one.")
        yield record


def read_records(path: Path, suffix: str, name: str) -> Iterator[Record]:
    if suffix not in FORMATS:
        raise UserError(f"{name}: {UNREAD}")
    try:
        if suffix == ".parquet":
            yield from as_records(enumerate(read_parquet(path), 1), name)
            return
        with (gzip.open if suffix.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as file:
            is_json = suffix.startswith(".json")
            yield from as_records(enumerate(json_values(file), 1) if is_json else delimited_rows(file, name), name)
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}). Mend or remove it.") from error
    except (ValueError, RecursionError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{name} could not be read: {error}") from error
