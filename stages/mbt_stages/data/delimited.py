"""Reads CSV and TSV. Every cell stays text, so "NA" and "007" are answers like any other."""

import csv
from collections.abc import Iterator
from itertools import chain, count
from typing import TextIO

from mbt_stages.data.json_text import LONGEST_ROW
from mbt_stages.errors import UserError
from mbt_stages.files import Row


def _numbered(file: TextIO, name: str) -> Iterator[tuple[int, list[str]]]:
    start = []
    for line in file:
        start.append(line)
        if line.strip():
            break
    csv.field_size_limit(LONGEST_ROW)
    delimiter = max(",\t;|", key="".join(start).count)
    reader = csv.reader(chain(start, file), delimiter=delimiter, skipinitialspace=True, strict=True)
    for number in count(1):
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(
                f'{name}, row {number}: a quoted cell is broken ({error}). Close its quote, and double any " inside it.'
            ) from error
        if cells is None:
            return
        if delimiter == "\t" and any("\n" in cell and cell.count("\t") >= len(cells) - 1 for cell in cells):
            raise UserError(f"{name}, row {number}: a quote here runs on into later rows. Save the file with quoting.")
        if any(map(str.strip, cells)):
            yield number, cells


def delimited_rows(file: TextIO, name: str) -> Iterator[tuple[int, Row]]:
    """Numbered as a spreadsheet shows them. An empty cell is None."""
    rows = _numbered(file, name)
    at, header = next(rows, (0, []))
    named = max((place for place, cell in enumerate(header, 1) if cell.strip()), default=0)
    names = [cell.strip() or f"column {place}" for place, cell in enumerate(header[:named], 1)]
    if repeated := [column for column in names if names.count(column) > 1]:
        raise UserError(f"{name} has two columns named '{repeated[0]}'. Rename one.")
    for number, cells in rows:
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            cure = "Mend or remove the row" if len(cells) < len(names) else "Quote a cell that holds the separator"
            raise UserError(
                f"{name}, row {number}: it has {len(cells)} cells, and the header in row {at} has {len(names)}. "
                f"{cure}, and keep nothing above the header."
            )
        if [cell.lstrip("\N{BYTE ORDER MARK}") for cell in cells] != header:  # as where files were joined
            yield number, {column: cell if cell.strip() else None for column, cell in zip(names, cells, strict=False)}
