"""The apply command: check, record, run what is missing, and print the table."""

import time
import uuid
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from mbt_k8s.errors import ClusterError
from mbt_runner import local_run
from mbt_runner.cli.console import out, say
from mbt_runner.cli.options import Options
from mbt_runner.cli.progress import ProgressView
from mbt_runner.cli.specs import Specs
from mbt_runner.compiler import compile_spec
from mbt_runner.lab import Lab
from mbt_runner.report.formats import print_table
from mbt_runner.sources import Sources
from mbt_runner.status import Status
from mbt_stages.errors import UserError

_PART_BYTES = 4 * 2**20
_POLL_SECONDS, _OUTAGE_SECONDS, _MLFLOW_SECONDS = 1, 300, 30


def upload(lab: Lab, files: dict[str, Path]) -> None:
    for sha in lab.missing_files(list(files)):
        path, name = files[sha], uuid.uuid4().hex
        size = path.stat().st_size
        if size > 16 * _PART_BYTES:
            say(f"Copying {path} to the store ({size / 2**20:.0f} MiB)")
        with path.open("rb") as file:
            for offset in range(0, max(size, 1), _PART_BYTES):
                lab.upload(sha, name, offset, file.read(_PART_BYTES), last=offset + _PART_BYTES >= size)


def _follow_cluster(lab: Lab, names: list[str], view: ProgressView) -> None:
    """Until the work has ended and MLflow has it. A controller that restarts is waited for."""
    answered = working = time.monotonic()
    while True:
        try:
            statuses = [lab.status(name) for name in names]
        except (ClusterError, OSError, HTTPException) as error:
            if time.monotonic() - answered > _OUTAGE_SECONDS:
                raise UserError(
                    f"Lost the controller: {error}\nThe run goes on. Follow it with `mbt-run status`."
                ) from error
        else:
            answered = time.monotonic()
            view.show(statuses)
            if any(status.state in ("running", "stopped") for status in statuses):
                working = answered
            elif all(status.in_mlflow for status in statuses) or answered - working > _MLFLOW_SECONDS:
                return
        time.sleep(_POLL_SECONDS)


def _faults(status: Status) -> list[str]:
    if status.state == "cancelled":
        return [f"{status.name} was cancelled. `mbt-run apply` takes it up again."]
    by_cause: dict[str, list[str]] = {}
    for step in status.steps:
        if step.state == "failed":
            by_cause.setdefault(step.detail, []).append(step.name)
    faults = [f"{', '.join(names)} failed: {cause}" for cause, names in by_cause.items()]
    if faults:
        faults.append("Finished steps are kept, and `mbt-run apply` tries the others again. `mbt-run logs` has more.")
    return faults


def apply(
    options: Options,
    specs: Specs,
    detach: Annotated[bool, Option("--detach", help="Return once the run has been started.")] = False,
    update: Annotated[bool, Option("--update", help="Move pinned hub branches to their latest commits.")] = False,
) -> None:
    """Run what is missing, show progress, and print the table."""
    loaded = options.load(specs)
    lab, is_local = options.lab(loaded), options.is_local(loaded)
    capacity, sources = lab.capacity(), Sources(partial(lab.pin, update=update, keep=True))
    experiments = [compile_spec(spec, options.cells(spec), sources, capacity) for spec in loaded]
    steps = {key: step for experiment in experiments for key, step in experiment.steps.items()}
    finished = set(lab.finished(list(steps)))
    missing = [step for key, step in steps.items() if key not in finished]
    capacity.check(missing)
    if is_local:
        local_run.check_installed(missing)
    upload(lab, sources.files)
    for experiment in experiments:
        lab.apply(experiment)
    names = [experiment.name for experiment in experiments]
    say(f"{', '.join(names)}: {len(finished)} steps reused, {len(missing)} to run")
    if detach:
        if is_local:
            local_run.detach(options.local_store(), names)
        say("It goes on in the background. Follow it with `mbt-run status`.")
        return

    try:
        with ProgressView(finished) as view:
            if is_local:
                local_run.run(
                    options.local_store(), names, say, lambda: view.show([lab.status(name) for name in names])
                )
            else:
                _follow_cluster(lab, names, view)
            statuses = [lab.status(name) for name in names]
            view.show(statuses)
    except KeyboardInterrupt:
        stopped = "Stopped. Finished work is kept, and `mbt-run apply` goes on from here."
        say(stopped if is_local else "The run goes on in the cluster. `mbt-run cancel` stops it.")
        raise Exit(130) from None

    for status in statuses:
        report = lab.report(status.name)
        if any(values for row in report.rows for values in row.values.values()):
            print_table(report, out)
        if not status.in_mlflow:
            later = "The next `mbt-run apply` sends the rest." if is_local else "The controller keeps trying."
            say(f"MLflow does not have all of {status.name} yet. {later}", "yellow")
    if any(status.state != "finished" for status in statuses):
        faults = [fault for status in statuses for fault in _faults(status)]
        raise UserError("\n".join(faults) or "The run did not finish. `mbt-run status` says what is left.")
