"""A step as an MLflow run."""

from mlflow.entities import Run

from mbt_stages.files import read_lines
from mbt_stages.store import CHECKPOINT, MANIFEST, METRICS, SAMPLES, Store
from mbt_stages.tracking.receipts import Receipt, write_receipt
from mbt_stages.tracking.runs import Runs
from mbt_stages.work import Manifest, Step

EXPERIMENT = "mbt steps"
"""Steps are shared between specs, so they have an experiment of their own. No spec's name holds a space."""


def _open(runs: Runs, step: Step) -> Run:
    model = step.model and step.model.model_dump(exclude={"weights": {"files", "size"}})
    params = {"stage": step.stage, "key": step.key, "inputs": step.inputs, "model": model, **step.settings}
    return runs.open(EXPERIMENT, f"{step.key}.{runs.voided[step.key]}", step.name, params)


def send_curves(runs: Runs, store: Store, step: Step, sent: int) -> int:
    """Sends a running step's points after the first `sent`, and returns how many it has."""
    points = list(read_lines(sorted(store.attempts(step.key).glob(f"*/{METRICS}"))))
    run = _open(runs, step)
    if run.info.status != "RUNNING":
        runs.client.update_run(run.info.run_id, status="RUNNING")
    runs.log(run, points[sent:], {})
    return len(points)


def send_failed(runs: Runs, step: Step, message: str) -> None:
    run = _open(runs, step)
    runs.log(run, [], {"error": message[:4000]})
    runs.client.set_terminated(run.info.run_id, "FAILED")


def send_finished(runs: Runs, store: Store, manifest: Manifest) -> None:
    step, summary, folder = manifest.step, manifest.summary, store.step(manifest.step.key)
    points = list(read_lines(folder.glob(METRICS)))
    curves = {name for point in points for name in point["values"]}
    totals = {name: value for name, value in summary.metrics.items() if name not in curves}
    totals |= {"rows": summary.rows, "seconds": manifest.seconds}
    totals |= {f"dropped/{reason}": count for reason, count in summary.dropped.items()}
    run = _open(runs, step)
    if "error" in run.data.tags:  # of an earlier attempt
        runs.client.delete_tag(run.info.run_id, "error")
    tags = {"hardware": manifest.hardware, "libraries": manifest.libraries, "path": folder}
    runs.log(run, [*points, {"step": 0, "time": manifest.finished, "values": totals}], tags)
    for name in (MANIFEST, SAMPLES, CHECKPOINT):
        runs.attach(run, folder / name)
    runs.client.set_terminated(run.info.run_id, end_time=int(manifest.finished * 1000))
    write_receipt(store, step.key, Receipt(experiment=run.info.experiment_id, run=run.info.run_id))
