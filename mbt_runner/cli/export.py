"""The export command."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

from typer import Option

from mbt_runner.cli.console import say
from mbt_runner.cli.experiments import Target
from mbt_runner.cli.options import Options
from mbt_runner.cli.report import experiment_of
from mbt_runner.experiment import CellRecord, Experiment, showing_only
from mbt_runner.lab import Lab
from mbt_runner.spec.narrow import narrow
from mbt_stages.errors import UserError
from mbt_stages.files import scratch_beside
from mbt_stages.store import CHECKPOINT, ROWS


def _choose(experiment: Experiment, options: Options, seed: int | None, is_model: bool) -> CellRecord:
    rows = narrow(experiment.views, options.only or [], options.skip or [])
    seeds = list(dict.fromkeys(cell.seed for cell in experiment.cells))
    if seed not in (None, *seeds):
        raise UserError(f"{experiment.name} has no seed {seed}. Choose from: {', '.join(map(str, seeds))}.")
    wanted = seeds[0] if seed is None else seed
    cells = [cell for cell in experiment.cells if (cell.scale, cell.method) in rows and cell.seed == wanted]
    if is_model and not (cells := [cell for cell in cells if cell.checkpoint]):
        raise UserError("That leaves no row with a tuned model. Choose another, or `--format parquet` for results.")
    if len(cells) > 1:
        listed = ", ".join(f"{cell.scale} {cell.method}" for cell in cells[:12])
        raise UserError(f"Choose one row with --only METHOD and --only SCALE. There are {len(cells)}: {listed}.")
    return cells[0]


@contextmanager
def _whole(folder: Path) -> Iterator[Path]:
    """The folder appears only once it is complete."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Name a new folder.")
    (scratch := scratch_beside(folder)).mkdir()
    try:
        yield scratch
        folder.mkdir(exist_ok=True)  # it may be the current one, or a mount
        for path in scratch.iterdir():
            shutil.move(path, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _download(lab: Lab, key: str, name: str, target: Path) -> Path:
    with target.open("wb") as file:
        while part := lab.read(key, name, file.tell()).data:
            file.write(part)
    return target


def _model(lab: Lab, experiment: Experiment, cell: CellRecord, folder: Path) -> None:
    from mbt_runner.export.card import model_card

    if not (cell.checkpoint and lab.finished([cell.checkpoint])):
        raise UserError(f"{cell.scale} {cell.method} has not finished training. See `mbt-run status`.")
    for name in lab.model_files(cell.checkpoint):
        _download(lab, cell.checkpoint, f"{CHECKPOINT}/{name}", folder / name)
    own = [view for view in experiment.views for row in view.rows if (row.scale, row.method) == cell.identity[:2]]
    bases = {(row.scale, row.method) for view in own for row in view.rows if row.method == row.base}
    views = showing_only(own, {cell.identity[:2], *(row for row in bases if row[0] == cell.scale)})
    cells = [other for other in experiment.cells if other.seed == cell.seed]
    report = lab.report(experiment.model_copy(update={"views": views, "cells": cells}))
    for result in report.results:
        result.title = f"Results: {result.heading}"
    (folder / "README.md").write_text(model_card(experiment, cell, report, lab.history().rows), encoding="utf-8")


def _tables(lab: Lab, experiment: Experiment, cell: CellRecord, folder: Path) -> None:
    from mbt_runner.export.tables import write_results, write_traces

    finished = set(lab.finished(cell.steps))
    with TemporaryDirectory(dir=folder) as copies:
        fetch = cache(lambda key: _download(lab, key, ROWS, Path(copies, key)))
        if cell.traces and cell.traces in finished:
            write_traces(
                folder / "traces.parquet", experiment.steps[cell.traces].inputs["questions"], cell.traces, fetch
            )
        for name, evaluation in cell.evaluations.items():
            if evaluation.score in finished:
                write_results(folder / f"results-{name}.parquet", evaluation, finished, fetch)
    if not any(folder.iterdir()):
        raise UserError(f"{cell.scale} {cell.method} has no traces or results yet. See `mbt-run status`.")
    if left := len(cell.steps) - len(finished):
        say(f"{left} of its steps have not finished, and their files or columns are missing.", "yellow")


def export(
    options: Options,
    spec: Target,
    folder: Annotated[Path, Option("--out", metavar="DIR", help="A new or empty folder.")],
    form: Annotated[Literal["model", "parquet"], Option("--format")] = "model",
    seed: Annotated[int | None, Option(help="Default: the spec's first.")] = None,
) -> None:
    """Copy out one row's model with a model card, or its traces and per-question results. Choose it with --only."""
    lab, name, loaded = options.find(spec)
    assert name
    experiment = experiment_of(lab, name, loaded)
    cell = _choose(experiment, options, seed, is_model=form == "model")
    with _whole(folder.resolve()) as scratch:
        (_model if form == "model" else _tables)(lab, experiment, cell, scratch)
    say(f"Wrote {cell.scale} {cell.method} to {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")
