"""Results go to standard output, and all else to standard error."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

out = Console(highlight=False)
err = Console(stderr=True, highlight=False)


def say(message: str, style: str = "") -> None:
    err.print(Text(message, style=style), soft_wrap=True)


def print_columns(rows: Iterable[tuple[str, str, str]], styles: dict[str, str]) -> None:
    """Prints a state, a name and a remark on each line."""
    listed = list(rows)
    widths = [max((len(row[column]) for row in listed), default=0) for column in (0, 1)]
    lines = [
        Text.assemble((state.ljust(widths[0]), styles.get(state, "")), "  ", f"{name:{widths[1]}}  {remark}".rstrip())
        for state, name, remark in listed
    ]
    out.print(Text("\n").join(lines), soft_wrap=True)
