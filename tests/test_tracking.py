import math
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from mlflow import MlflowException
from transformers import AutoModelForCausalLM

from mbt_runner import tracker
from mbt_stages.tracking.runs import Runs
from support import Bench


def runs_of(client, experiment):
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return {run.info.run_name: run for run in found}


def test_cells_and_steps_reach_mlflow_once_and_after_an_outage(toy_spec, tmp_path, monkeypatch):
    bench = Bench(tmp_path / "store", toy_spec).run()
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("MBT_MLFLOW_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        started = time.monotonic()
        with pytest.raises(MlflowException):
            tracker.send(bench.store, bench.experiment)
        assert time.monotonic() - started < 30
    assert not bench.lab.status("toy").in_mlflow
    tracker.send(bench.store, bench.experiment)
    assert bench.lab.status("toy").in_mlflow

    client = Runs(bench.store).client
    cells, steps = runs_of(client, "toy"), runs_of(client, "mbt steps")
    assert set(steps) == {step.name for step in bench.experiment.steps.values()}
    assert {run.info.status for run in (*cells.values(), *steps.values())} == {"FINISHED"}
    cell, sft = cells["toy mbt-s-sft"], steps["toy/mbt-s-sft/sft"]
    assert cell.data.params.items() >= {"scale": "toy", "formulation": "s", "sft.learning_rate": "0.01"}.items()
    assert cell.data.metrics["test/f1"] == bench.report().results[0].rows[1].values["test"]["f1"].value > 0
    assert cell.data.tags["step.toy/mbt-s-sft/sft"] == sft.info.run_id
    losses = [point.value for point in client.get_metric_history(sft.info.run_id, "loss")]
    assert len(losses) == 10 * math.ceil(sft.data.metrics["rows"] / 4)
    assert losses[-1] < losses[0]
    assert {item.path for item in client.list_artifacts(sft.info.run_id)} == {"manifest.json", "samples.md", "model"}
    assert (bench.store.step(bench.step("/sft").key) / "model/model.safetensors").stat().st_nlink == 3
    (tmp_path / "download").mkdir()
    assert AutoModelForCausalLM.from_pretrained(
        client.download_artifacts(cell.info.run_id, "model", tmp_path / "download")
    )

    other = Bench(tmp_path / "store", toy_spec, "name=other")
    tracker.send(other.store, other.experiment)
    assert runs_of(client, "other")["toy mbt-s-sft"].data.tags["step.toy/mbt-s-sft/sft"] == sft.info.run_id
    assert len(client.search_runs([sft.info.experiment_id])) == len(steps)
    reports = client.search_runs([client.get_experiment_by_name(tracker.REPORTS).experiment_id])
    assert [run.info.run_name for run in reports] == ["other", "toy"]
    page = Path(client.download_artifacts(reports[1].info.run_id, "report.html", str(tmp_path))).read_text()
    assert "<title>toy</title>" in page


def test_a_changed_param_a_deleted_run_and_a_deleted_experiment_stop_nothing(toy_spec, tmp_path):
    runs = Runs(Bench(tmp_path / "store", toy_spec).store)
    first = runs.open("e", "id", "name", {"gpus": 1})
    assert runs.open("e", "id", "name", {"gpus": 2}).info.run_id == first.info.run_id
    runs.client.delete_run(first.info.run_id)
    assert runs.open("e", "id", "name", {}).info.run_id != first.info.run_id
    runs.client.delete_experiment(first.info.experiment_id)
    run = runs.open("e", "id", "name", {})
    runs.log(run, [{"step": 0, "time": 0, "values": {"a%b": 1}}], {})
    assert runs.client.get_run(run.info.run_id).data.metrics == {"a_b": 1}


def test_no_library_sends_telemetry():
    script = """
import mbt_stages, datasets.config, huggingface_hub.constants, mlflow.telemetry.utils, os
assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY and not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
assert mlflow.telemetry.utils.is_telemetry_disabled() and os.environ["VLLM_NO_USAGE_STATS"] == "1"
"""
    assert subprocess.run([sys.executable, "-c", script], env={"HF_HUB_OFFLINE": "1"}).returncode == 0
