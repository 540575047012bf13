"""The gc command."""

from collections import Counter
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from mbt_runner.cli.console import print_columns, say
from mbt_runner.cli.options import Options


def gc(options: Options, yes: Annotated[bool, Option("--yes", help="Delete it.")] = False) -> None:
    """Show what no applied experiment and no running Job needs, and with --yes delete it."""
    options.refuse("gc", "only", "skip", "smoke", "set")
    sizes = Counter[str]()
    for garbage in options.lab([]).gc(yes):
        sizes[garbage.name] += garbage.bytes
    if not sizes:
        say(f"Nothing to free ({options.place()}). `mbt-run delete` retires an experiment, and gives up its steps.")
        return
    print_columns(((decimal(size).rjust(9), name, "") for name, size in sizes.most_common()), {})
    total = decimal(sizes.total())
    say(
        f"Freed {total} ({options.place()})."
        if yes
        else f"`mbt-run gc --yes {options.place()}` deletes these for good, and frees {total}."
    )
