"""A result as Markdown."""

import re

from mbt_runner.report.grid import Entry, Grid, footnotes, grids
from mbt_runner.report.model import Result

_RANKS = {1: "**{}**", 2: "<ins>{}</ins>", None: "{}"}  # GitHub strips <u>


def escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~${}#]", r"\\\g<0>", text)


def _entry(entry: Entry) -> str:
    parts = [
        _RANKS[entry.rank].format(entry.value) + entry.noise,
        entry.spread and f"\N{PLUS-MINUS SIGN}{entry.spread}",
        entry.interval and f"<sub>{entry.interval}</sub>",
        entry.paper and f"({entry.paper})",
    ]
    return " ".join(filter(None, parts))


def _table(grid: Grid) -> str:
    header = [*grid.headings, *(f"{column.above} {column.title}".strip() for column in grid.columns)]
    rows = [
        list(map(escape, header)),
        [":--"] * len(grid.headings) + ["--:"] * len(grid.columns),
        *([*map(escape, line.labels), *map(_entry, line.entries)] for section in grid.sections for line in section),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def as_markdown(result: Result, bare: bool = False) -> str:
    tables = grids(result, bare)
    key, *notes = map(escape, footnotes(result, tables, "Bold is the best and underlined the second best"))
    parts = [f"## {escape(result.heading)}", *map(_table, tables), key, "\n".join(f"- {note}" for note in notes)]
    return "\n\n".join(filter(None, parts)) + "\n"
