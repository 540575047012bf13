"""Writes that survive a kill: whole-file replacement, journals, and Parquet."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from pydantic import BaseModel

if TYPE_CHECKING:
    import pyarrow as pa

Row = dict[str, Any]
Record = TypeVar("Record", bound=BaseModel)
_BATCH_ROWS = 1024


def scratch_beside(path: Path) -> Path:
    """An unused hidden name from which `path` can be made by a rename."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")


def write_record(path: Path, record: BaseModel, replace: bool = True) -> None:
    scratch = scratch_beside(path)
    try:
        with scratch.open("w", encoding="utf-8") as file:
            file.write(record.model_dump_json(indent=1))
            file.flush()
            os.fsync(file.fileno())
        if replace:
            scratch.replace(path)
        else:
            with suppress(FileExistsError):
                path.hardlink_to(scratch)
    finally:
        scratch.unlink(missing_ok=True)


def read_record(path: Path, kind: type[Record]) -> Record | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None


def append_line(journal: Path, row: Row) -> None:
    """The line break comes first, so a row is whole even after one that a kill left torn."""
    with journal.open("a", encoding="utf-8") as file:
        file.write("\n" + json.dumps(row))


def read_lines(journals: Iterable[Path]) -> Iterator[Row]:
    """The rows of journals, without any line that a kill or a crash left torn."""
    for journal in journals:
        with journal.open("rb") as file:
            for line in file:
                try:
                    yield json.loads(line)
                except ValueError:
                    continue


def schema_of(columns: Mapping[str, type]) -> "pa.Schema":
    import pyarrow as pa

    plain = {str: pa.string(), int: pa.int32(), float: pa.float64(), bool: pa.bool_()}
    return pa.schema({name: plain.get(kind) or pa.list_(plain[get_args(kind)[0]]) for name, kind in columns.items()})


def write_parquet(path: Path, rows: Iterable[Row], schema: "pa.Schema") -> int:
    """Writes rows a batch at a time, and returns how many there were."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    count, rest = 0, iter(rows)
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        while batch := list(islice(rest, _BATCH_ROWS)):
            writer.write_table(pa.Table.from_pylist(batch, schema))
            count += len(batch)
    return count


def read_parquet(path: Path, columns: list[str] | None = None) -> Iterator[Row]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns):
            yield from batch.to_pylist()
