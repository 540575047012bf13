"""The apply command: check, record, run what is missing, and print the table."""

import time
from collections.abc import Set
from contextlib import nullcontext
from functools import partial
from http.client import HTTPException
from typing import Annotated

from typer import Exit, Option

from mbt_k8s.errors import ClusterError
from mbt_runner import local_run
from mbt_runner.capacity import Capacity
from mbt_runner.cli.console import out, say
from mbt_runner.cli.options import Options, tolerant_sources
from mbt_runner.cli.preflight import check_fit, upload
from mbt_runner.cli.progress import ProgressView
from mbt_runner.cli.report import print_examples
from mbt_runner.cli.specs import Specs
from mbt_runner.compiler import compile_spec
from mbt_runner.experiment import Experiment
from mbt_runner.lab import Lab
from mbt_runner.prepare import prepared
from mbt_runner.ready import by_key
from mbt_runner.report.terminal import print_report
from mbt_runner.sources import Sources
from mbt_runner.spec.cell import Cell
from mbt_runner.spec.load import LoadedSpec
from mbt_runner.status import Status
from mbt_stages.errors import UserError
from mbt_stages.stages import STAGES

_POLL_SECONDS, _OUTAGE_SECONDS, _MLFLOW_SECONDS = 1, 300, 30


def _follow_cluster(lab: Lab, names: list[str], keys: Set[str], view: ProgressView) -> list[Status]:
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
            found = {step.key for status in statuses for step in status.steps}
            if {key for key in found if STAGES[key.partition("-")[0]].kind != "preparation"} != keys:
                raise UserError(f"Another spec has been applied as {', '.join(names)}. Give this one its own `name`.")
            view.show(statuses)
            if any(status.state in ("running", "stopped") for status in statuses):
                working = answered
            elif all(status.in_mlflow for status in statuses) or answered - working > _MLFLOW_SECONDS:
                return statuses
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


def _compile(loaded: LoadedSpec, cells: list[Cell], lab: Lab, sources: Sources, capacity: Capacity) -> Experiment:
    part = compile_spec(loaded, cells, sources, capacity)
    if len(cells) == len(loaded.cells):
        return part
    # What was left out need not be within reach, such as a model that is still gated.
    rest = tolerant_sources(lab, [loaded.name]).with_pins_of(sources)
    return compile_spec(loaded, loaded.cells, rest, capacity).wanting_only(part)


def _conclude(
    options: Options, lab: Lab, experiments: list[Experiment], statuses: list[Status], is_local: bool
) -> None:
    for experiment, status in zip(experiments, statuses, strict=True):
        if options.smoke:
            print_examples(lab.examples(experiment.name))
        report = lab.outcome(experiment.name)
        report.results = [result for result in report.results if not result.is_empty]
        print_report(report, out)
        if report.results:
            say(f"`mbt-run report {report.name} --format html {options.place()}` has the figures and the traces.")
        if not status.in_mlflow:
            later = "The next `mbt-run apply` sends the rest." if is_local else "The controller keeps trying."
            say(f"MLflow does not have all of {status.name} yet. {later}", "yellow")
    if any(status.state != "finished" for status in statuses):
        faults = [fault for status in statuses for fault in _faults(status)]
        raise UserError("\n".join(faults) or "The run did not finish. `mbt-run status` says what is left.")


def apply(
    options: Options,
    specs: Specs,
    detach: Annotated[bool, Option("--detach", help="Return once the run has been started.")] = False,
    update: Annotated[bool, Option("--update", help="Move pinned hub branches to their latest commits.")] = False,
    force: Annotated[bool, Option("--force", help="Replace a colleague's experiment of the same name.")] = False,
) -> None:
    """Run what is missing, show progress, and print the table."""
    loaded = options.load(specs)
    lab, store = options.lab(loaded), options.local_store() if options.is_local(loaded) else None
    sources = Sources(partial(lab.pin, update=update, keep=True, names=[spec.name for spec in loaded]))
    capacity = lab.capacity()
    experiments = [_compile(spec, cells, lab, sources, capacity) for spec, cells in options.narrowed(loaded)]
    names = [experiment.name for experiment in experiments]
    steps = by_key(experiment.wanted_steps() for experiment in experiments)
    finished = set(lab.finished(list(steps)))
    missing = [step for key, step in steps.items() if key not in finished]
    capacity.check(missing)
    if store:
        local_run.check_installed(missing, capacity, say)
    if missing:
        site, checked = lab.site(), lab.history().checked
        if site:
            check_fit(options.cluster, site, experiments, finished)
        downloads = bool(site and not site.hub.offline)
        experiments = [prepared(experiment, finished, checked, downloads) for experiment in experiments]

    with local_run.alone_in(store, say) if store else nullcontext(0) as lock:
        upload(lab, sources.files)
        for experiment in experiments:
            if stopped := lab.apply(experiment, options.user(), force):
                say(f"{experiment.name} has changed, so these steps stop: {', '.join(stopped)}", "yellow")
        say(f"{', '.join(names)}: {len(finished)} steps reused, {len(missing)} to run")
        if detach:
            if store:
                local_run.detach(store, names, lock)
            say("It goes on in the background. Follow it with `mbt-run status`.")
            return
        try:
            with ProgressView(finished) as view:
                if store:
                    local_run.run(store, names, say, lambda: view.show([lab.status(name) for name in names]))
                    statuses = [lab.status(name) for name in names]
                    view.show(statuses)
                else:
                    statuses = _follow_cluster(lab, names, steps.keys(), view)
        except KeyboardInterrupt:
            paused = "Stopped. Finished work is kept, and `mbt-run apply` goes on from here."
            say(paused if store else "The run goes on in the cluster. `mbt-run cancel` stops it.")
            raise Exit(130) from None
        _conclude(options, lab, experiments, statuses, is_local=store is not None)
