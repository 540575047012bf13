"""The report command."""

import sys
import textwrap
from pathlib import Path
from typing import Annotated, Literal

from rich.text import Text
from typer import Option

from mbt_runner.cli.console import out, say
from mbt_runner.cli.experiments import Target
from mbt_runner.cli.options import Options, tolerant_sources
from mbt_runner.compiler import compile_spec, spec_digest
from mbt_runner.experiment import Experiment, showing_only
from mbt_runner.lab import Lab
from mbt_runner.report.examples import Example
from mbt_runner.report.files import as_csv, write_folder
from mbt_runner.report.latex import as_latex
from mbt_runner.report.markdown import as_markdown
from mbt_runner.report.panels import panels
from mbt_runner.report.terminal import print_report
from mbt_runner.spec.load import SMOKE_SUFFIX, LoadedSpec
from mbt_runner.spec.narrow import narrow
from mbt_stages.errors import UserError


def print_examples(examples: list[Example]) -> None:
    for example in examples:
        out.print(Text(example.step, style="bold"), soft_wrap=True)
        for name, text in example.fields.items():
            out.print(Text.assemble((f"  {name:10}", "dim"), textwrap.indent(text, " " * 12).strip()), soft_wrap=True)
        out.print()


def experiment_of(lab: Lab, name: str, loaded: LoadedSpec | None) -> Experiment:
    """As it was applied. A spec that never was may still have results, from other specs that share its steps."""
    if name.endswith(SMOKE_SUFFIX):
        say("This is a smoke run, not a result.", "yellow")
    if loaded and name not in lab.names():
        compiled = compile_spec(loaded, loaded.cells, tolerant_sources(lab, []), lab.capacity())
        if lab.finished([evaluation.score for cell in compiled.cells for evaluation in cell.evaluations.values()]):
            return compiled
    applied = lab.experiment(name)
    if loaded and spec_digest(loaded) != applied.spec_digest:
        say(f"This spec is not the one last applied as '{name}'. This is of that one.", "yellow")
    return applied


def _print_page(page: bytes, name: str) -> None:
    if sys.stdout.isatty():
        Path(f"{name}.html").write_bytes(page)
        say(f"Wrote {name}.html")
    else:
        sys.stdout.buffer.write(page)


def report(
    options: Options,
    spec: Target,
    form: Annotated[Literal["table", "csv", "markdown", "latex", "html"], Option("--format")] = "table",
    folder: Annotated[
        Path | None, Option("--out", metavar="DIR", help="Write CSV, Markdown, LaTeX and the figures here.")
    ] = None,
    bare: Annotated[bool, Option("--bare", help="Leave out intervals and all else that the paper lacks.")] = False,
) -> None:
    """Print the tables of results, of a partial run too, or write them out with the figures."""
    lab, name, loaded = options.find(spec)
    assert name
    experiment = experiment_of(lab, name, loaded)
    views = showing_only(experiment.views, narrow(experiment.views, options.only or [], options.skip or []))
    if not views:
        raise UserError("--only and --skip leave only hidden rows. Name others.")
    experiment = experiment.model_copy(update={"views": views})
    if name.endswith(SMOKE_SUFFIX):
        folder = folder and folder / "smoke"
    if form == "html" and not folder:
        _print_page(lab.page(experiment, bare).encode(), name)
        return
    found = lab.report(experiment)
    if folder:
        figures = write_folder(found, folder, bare)
        if form == "html":
            (folder / "report.html").write_text(lab.page(experiment, bare), encoding="utf-8")
        files = "report.html, " * (form == "html") + "results.csv, report.md, report.tex, tables/"
        say(f"Wrote to {folder}: {files}" + (f", and {len(figures)} files in figures/" if figures else ""))
    if form == "csv":
        print(as_csv(found), end="")
    elif form in ("latex", "markdown"):
        print("\n".join((as_latex if form == "latex" else as_markdown)(r, bare) for r in found.results), end="")
    elif not folder:
        print_report(found, out, bare)
        if any(map(panels, found.results)):
            say(f"`mbt-run report {spec} --out DIR` draws the figures.")
