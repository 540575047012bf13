"""The preview command."""

import os
from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, Option

from mbt_runner.capacity import Capacity
from mbt_runner.cli.console import out, say
from mbt_runner.cli.options import Options, tolerant_sources
from mbt_runner.compiler import compile_spec
from mbt_runner.pins import look_up
from mbt_runner.preview import Preview
from mbt_runner.sources import Sources


def _visible(text: str) -> str:
    """A terminal would obey a control character."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def preview(
    options: Options,
    spec: Annotated[Path, Argument(metavar="SPEC")],
    rows: Annotated[int, Option(min=1, max=1000, help="How many questions to show each prompt for.")] = 2,
) -> None:
    """Show a few rows as the student, the teacher and the judge will see them, with their token counts."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    [(loaded, cells)] = options.narrowed(options.load([spec]))
    is_local = options.is_local([loaded])
    sources = tolerant_sources(options.lab([loaded]), [loaded.name]) if is_local else Sources(look_up, tolerant=True)
    made = Preview(loaded.spec, compile_spec(loaded, cells, sources, Capacity.alike(0, 0)), sources, rows)
    for problem in sources.problems:
        say(f"Not resolved: {problem}", "yellow")
    for shown in made.shown():
        question, others = shown.question, len(shown.steps) - 1
        heading = shown.steps[0] + (f", and {others} more step{'s' * (others > 1)}" if others else "")
        gold = f"Question {question['id']}. Accepted: {' | '.join([question['answer'], *question['aliases']])}"
        lines = [(f"== {heading}", "bold"), (gold, "cyan"), (shown.text.rstrip("\n"), "")]
        for text, style in (*lines, *((count, "red" if "too long" in count else "cyan") for count in shown.counts)):
            out.print(Text(_visible(text), style), soft_wrap=True)
        out.print()
    for problem in made.problems:
        say(problem, "yellow")
