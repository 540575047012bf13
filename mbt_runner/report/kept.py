"""Keeps the report that `apply` ends with, so that an `apply` with nothing to do resamples nothing."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

import mbt_runner
import mbt_stages
from mbt_runner.experiment import Experiment
from mbt_runner.report.model import Report
from mbt_stages.files import read_record, write_record
from mbt_stages.settings import digest
from mbt_stages.store import MANIFEST, Store


class _Kept(BaseModel):
    basis: str
    report: Report


def fresh_report(store: Store, experiment: Experiment) -> Report:
    from mbt_runner.report.results import Results

    return Results(store, experiment).report()


def kept_report(store: Store, experiment: Experiment) -> Report:
    """It is made again if the experiment, its steps or the code that measures them has changed."""
    keys = {key for cell in experiment.cells for key in cell.steps}
    finished = sorted(keys & store.finished())
    basis = digest(
        experiment.model_dump_json(exclude={"steps", "pins"}),
        [experiment.steps[key].name for key in sorted(keys)],
        {key: (store.step(key) / MANIFEST).stat().st_mtime_ns for key in finished},
        {key: sorted(jobs) for key, jobs in store.failures().items() if key in experiment.steps},
        [max(path.stat().st_mtime_ns for path in Path(p.__path__[0]).rglob("*.py")) for p in (mbt_runner, mbt_stages)],
    )
    path = store.root / "experiments" / experiment.name / "report.json"
    with suppress(ValidationError):
        if (kept := read_record(path, _Kept)) and kept.basis == basis:
            return kept.report
    report = fresh_report(store, experiment)
    with suppress(OSError):  # a full store still reports
        write_record(path, _Kept(basis=basis, report=report))
    return report
