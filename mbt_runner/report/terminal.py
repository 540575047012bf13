"""A report as terminal tables."""

from itertools import groupby

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mbt_runner.report.grid import Entry, Grid, footnotes, grids
from mbt_runner.report.model import Report

_MARKS = {1: ("*", "bold"), 2: ("+", "underline"), None: ("", "")}
_GAP = 2


def _parts(entry: Entry) -> list[tuple[str, str]]:
    """The marks are text as well as style, so they survive a pipe."""
    mark, style = _MARKS[entry.rank]
    return [
        (entry.value, style),
        (mark + entry.noise, ""),
        (entry.spread and f" \N{PLUS-MINUS SIGN}{entry.spread}", ""),
        (entry.interval and f" {entry.interval}", "dim"),
        (entry.paper and f" ({entry.paper})", "cyan"),
    ]


def _column_texts(grid: Grid, place: int) -> list[Text]:
    """A column's entries, padded so that each of their parts lines up."""
    rows = [_parts(line.entries[place]) for section in grid.sections for line in section]
    widths = [max(len(text) for text, _ in part) for part in zip(*rows, strict=True)]
    return [
        Text.assemble(
            " " * (widths[0] - len(value[0])),
            value,
            *((text.ljust(width), style) for (text, style), width in zip(rest, widths[1:], strict=True)),
        )
        for value, *rest in rows
    ]


def _stretches(grid: Grid, widths: list[int], room: float) -> list[list[int]]:
    """The columns of each table: all, or else a dataset's or scale's at a time, or else as many as fit."""
    places = range(len(grid.columns))
    if sum(widths) <= room:
        return [list(places)]
    stretches: list[list[int]] = []
    for _, own in groupby(places, key=lambda place: grid.columns[place].above):
        stretches.append([])
        for place in own:
            if stretches[-1] and sum(widths[other] for other in (*stretches[-1], place)) > room:
                stretches.append([])
            stretches[-1].append(place)
    return stretches


def _table(grid: Grid, places: list[int], texts: list[list[Text]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in grid.headings:
        table.add_column(Text(heading))
    for place in places:
        column = grid.columns[place]
        is_first = place == places[0] or column.above != grid.columns[place - 1].above
        table.add_column(Text(f"{column.above * is_first}\n" * bool(column.above) + column.title))
    rows = zip(*(texts[place] for place in places), strict=True)
    for section in grid.sections:
        for line in section:
            table.add_row(*map(Text, line.labels), *next(rows))
        table.add_section()
    return table


def _print_grid(grid: Grid, console: Console) -> None:
    texts = [_column_texts(grid, place) for place in range(len(grid.columns))]
    widths = [_GAP + max(len(own[0]), len(c.title), len(c.above)) for own, c in zip(texts, grid.columns, strict=True)]
    labels = zip(grid.headings, *(line.labels for section in grid.sections for line in section), strict=True)
    room = console.width - sum(_GAP + max(map(cell_len, column)) for column in labels) + _GAP
    for places in _stretches(grid, widths, room if console.is_terminal else float("inf")):
        table = _table(grid, places, texts)
        table.width = console.measure(table, options=console.options.update_width(100_000)).maximum
        console.print(table, "", crop=False)


def print_report(report: Report, console: Console, bare: bool = False) -> None:
    """A table too wide for the terminal is split. No figure is cut."""
    for index, result in enumerate(report.results):
        console.print(Text("\n" * bool(index) + result.heading, style="bold"), soft_wrap=True)
        tables = grids(result, bare)
        for grid in tables:
            _print_grid(grid, console)
        for note in footnotes(result, tables, "* is the best and + the second best"):
            console.print(Text(note, style="dim"), soft_wrap=True)
