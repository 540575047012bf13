"""Logs each cell, and the report, as an MLflow run, and sends the steps that their own Jobs could not."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mbt_runner.experiment import CellRecord, Experiment
from mbt_runner.live import read_live
from mbt_runner.ready import downstream, given_up
from mbt_stages.settings import digest
from mbt_stages.store import CHECKPOINT, Store
from mbt_stages.tracking.receipts import Receipt, all_receipts, read_receipt, times_voided, write_receipt

if TYPE_CHECKING:
    from mbt_stages.tracking.runs import Runs

REPORTS = "mbt reports"
"""Apart from the cells, whose experiment is the table."""
PAGE = "report.html"
_PERIOD_SECONDS = 2


def _identity(experiment: Experiment, cell: CellRecord, base: list[str], voided: Counter[str]) -> str:
    """Other settings make another run, so no run's params or metrics ever change their meaning."""
    return digest(experiment.name, cell.identity, cell.steps, base, sum(voided[key] for key in (*cell.steps, *base)))


def _unsent_cells(
    experiment: Experiment, sent: set[str], voided: Counter[str]
) -> dict[str, tuple[CellRecord, list[str]]]:
    """Cells with news for MLflow, and their base cells' steps, by the receipt that sending them earns."""
    found, bases = {}, experiment.bases()
    for cell in experiment.cells:
        own = bases.get(cell.identity, cell).evaluations.values()
        base = [key for evaluation in own for key in evaluation.ends]
        known = [key for key in (*cell.steps, *base) if key in sent]
        receipt = f"cell-{digest(_identity(experiment, cell, base, voided), known)}"
        if receipt not in sent and any(evaluation.score in sent for evaluation in cell.evaluations.values()):
            found[receipt] = (cell, base)
    return found


def _results(experiment: Experiment) -> set[str]:
    return {key for key, step in experiment.steps.items() if step.kind != "preparation"}


def _unsent_report(store: Store, experiment: Experiment, finished: set[str], sent: set[str]) -> str | None:
    """The receipt for its page, once nothing that is wanted can still finish."""
    wanted, cells = experiment.wanted_keys().keys(), experiment.cells
    if left := wanted - finished:
        failed = given_up(store.failures()).keys() - finished
        if not failed or left - downstream(experiment.wanted_steps(), failed):
            return None
    if not any(evaluation.score in finished for cell in cells for evaluation in cell.evaluations.values()):
        return None
    voided = times_voided(store)
    results = {key: voided[key] for key in _results(experiment) & finished}
    receipt = f"report-{digest(experiment.name, [view.model_dump() for view in experiment.views], results)}"
    return None if receipt in sent else receipt


def _send_report(runs: "Runs", store: Store, experiment: Experiment, identity: str) -> Receipt:
    from mbt_runner.report.html import as_html

    run, path = runs.open(REPORTS, identity, experiment.name, {}), store.root / "experiments" / experiment.name / PAGE
    try:
        page = as_html(store, experiment)
        path.unlink(missing_ok=True)  # an earlier run keeps its link to the earlier page
        path.write_text(page, encoding="utf-8")
        runs.attach(run, path, is_small=True)
    except Exception as error:  # it takes too long to be tried every round
        runs.log(run, [], {"path": path, "error": f"{error!r:.4000}"})
        runs.client.set_terminated(run.info.run_id, "FAILED")
    else:
        runs.log(run, [], {"path": path})
        runs.client.set_terminated(run.info.run_id)
    return Receipt(experiment=run.info.experiment_id, run=run.info.run_id)


def unsent(store: Store, experiment: Experiment, finished: set[str]) -> bool:
    sent = all_receipts(store)
    return bool(
        (_results(experiment) & finished) - sent
        or _unsent_cells(experiment, sent, times_voided(store))
        or _unsent_report(store, experiment, finished, sent)
    )


def _send_cell(
    runs: "Runs", store: Store, experiment: Experiment, cell: CellRecord, base: list[str], values: dict[str, float]
) -> Receipt:
    name = f"{cell.scale} {cell.method}" + (f" seed {cell.seed}" if cell.seed else "")
    run = runs.open(experiment.name, _identity(experiment, cell, base, runs.voided), name, cell.params)
    receipts = {experiment.steps[key].name: read_receipt(store, key) for key in cell.steps}
    linked = {name: receipt for name, receipt in receipts.items() if receipt}
    links = [f"- [`{name}`](#/experiments/{r.experiment}/runs/{r.run})" for name, r in linked.items()]
    tags = {
        "step": {name: receipt.run for name, receipt in linked.items()},
        "mlflow.note.content": "\n".join(links)[:7000],
        "checkpoint": cell.checkpoint and store.step(cell.checkpoint) / CHECKPOINT,
    }
    runs.log(run, [{"step": 0, "time": run.info.start_time / 1000, "values": values}], tags)
    if cell.checkpoint and runs.artifacts == "link":  # an upload is made once, to the step's run
        runs.attach(run, store.step(cell.checkpoint) / CHECKPOINT)
    if len(linked) == len(receipts):
        runs.client.set_terminated(run.info.run_id)
    return Receipt(experiment=run.info.experiment_id, run=run.info.run_id)


def send(store: Store, experiment: Experiment) -> None:
    """Does nothing, and imports no MLflow, if there is no news."""
    finished = store.finished()
    # A live Job logs its own steps. Read second, these cover every step above whose Job has not ended.
    live = [name for name, state in read_live(store).jobs.items() if state.phase != "leaving"]
    busy = {step.key for name in live if (job := store.job(name)) for step in job.steps}
    sent = all_receipts(store)
    left_over = (_results(experiment) & finished) - sent - busy
    report = _unsent_report(store, experiment, finished, sent)
    if not (left_over or report or _unsent_cells(experiment, sent, times_voided(store))):
        return
    from mbt_runner.report.results import Results
    from mbt_stages.tracking.runs import Runs
    from mbt_stages.tracking.steps import send_finished

    runs = Runs(store)
    for key in sorted(left_over):
        if manifest := store.manifest(key):
            send_finished(runs, store, manifest)
    results = Results(store, experiment, resamples=0)
    for receipt, (cell, base) in _unsent_cells(experiment, sent | left_over, runs.voided).items():
        write_receipt(store, receipt, _send_cell(runs, store, experiment, cell, base, results.values(cell)))
    if report:
        write_receipt(store, report, _send_report(runs, store, experiment, report))


def _send_all(store: Store, experiments: Callable[[], list[Experiment]]) -> Iterator[Exception]:
    """Whatever is wrong with MLflow or the volume, the work goes on."""
    try:
        listed = experiments()
    except OSError as error:
        listed = []
        yield error
    for experiment in listed:
        try:
            send(store, experiment)
        except Exception as error:
            yield error


@contextmanager
def tracking(
    store: Store, experiments: Callable[[], list[Experiment]], complain: Callable[[str], None]
) -> Iterator[None]:
    """Keeps MLflow up to date in the background, and once more after a block that ends normally."""
    closing = threading.Event()

    def keep_up() -> None:
        complained_at = None
        while True:
            is_last = closing.wait(_PERIOD_SECONDS)
            for error in _send_all(store, experiments):
                if complained_at is None or time.monotonic() - complained_at > 600:
                    complained_at = time.monotonic()
                    complain(f"MLflow could not be written to, and will be tried again: {error}")
            if is_last:
                return

    thread = threading.Thread(target=keep_up, daemon=True)
    thread.start()
    yield
    closing.set()
    thread.join()
