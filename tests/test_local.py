"""The local runtime through the command line, with real subprocesses."""

import csv
import json
import os
import signal
import subprocess
import urllib.request
from contextlib import suppress

import psutil
import torch

from conftest import downloaded
from mbt_stages.store import CHECKPOINT, Store
from models import JUDGE
from support import MBT_RUN, SPECS, Bench, eventually, free_port, mbt_run, weights_of


def test_the_demo_trains_models_that_answer_unseen_questions_and_runs_nothing_twice(small_model, tmp_path):
    downloaded(JUDGE)
    assert mbt_run("init", cwd=tmp_path).returncode == 0
    first = mbt_run("apply", "specs/demo.yaml", cwd=tmp_path)
    assert first.returncode == 0, first.stderr
    assert "No answer" in first.stdout
    rows = csv.DictReader(mbt_run("report", SPECS / "demo.yaml", "--format", "csv", cwd=tmp_path).stdout.splitlines())
    table = {(row["method"], row["metric"]): float(row["value"]) for row in rows}
    for method in ("mbt-s", "mbt-r"):
        assert table[method, "em"] >= 25
        assert abs(table[method, "llm"] - table[method, "em"]) <= 25
        assert table[method, "no_answer"] < table["base", "no_answer"]
    store = Store(tmp_path / ".mbt")
    assert {key.split("-")[0] for key in store.finished()} == {
        "check",
        "load",
        "generate",
        "select",
        "sft",
        "grpo",
        "score",
        "judge",
    }

    jobs = store.jobs()
    again = mbt_run("apply", SPECS / "demo.yaml", cwd=tmp_path)
    assert (again.returncode, again.stdout, store.jobs()) == (0, first.stdout, jobs)
    assert again.stderr == "demo: 21 steps reused, 0 to run\n" + first.stderr.splitlines(keepends=True)[-1]


def test_ctrl_c_and_kill_9_lose_nothing_and_leave_no_process(toy_spec, tmp_path):
    changes = ["methods=[mbt-s-sft]", "sft={epochs: 100, learning_rate: 1e-3, checkpoint_minutes: 0}"]
    apply = [MBT_RUN, "apply", toy_spec, *(part for change in changes for part in ("--set", change))]
    expected = Bench(tmp_path / "unbroken", toy_spec, *changes, "sft.checkpoint_minutes=10").run()
    store, sft = Store(tmp_path / ".mbt"), expected.step("/sft").key

    def checkpoint():
        with suppress(FileNotFoundError):  # one may be removed while it is listed
            return max(
                (int(p.parent.name[11:]) for p in store.attempts(sft).glob("*/checkpoint-*/complete")), default=0
            )
        return 0

    def hear_ctrl_c():  # whatever a shell starts in the background ignores it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    for number, moment in [
        (signal.SIGKILL, store.finished),
        (signal.SIGINT, lambda: checkpoint() >= 10),
        (signal.SIGKILL, lambda: checkpoint() >= 60),
    ]:
        with subprocess.Popen(apply, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as run:
            eventually(moment)
            children = psutil.Process(run.pid).children(recursive=True)
            run.send_signal(number)
            assert "Traceback" not in run.communicate()[1]
        assert run.returncode == (130 if number == signal.SIGINT else -number)
        eventually(lambda children=children: all(map(gone, children)), seconds=20)
    assert sft not in store.finished()

    with subprocess.Popen(apply, cwd=tmp_path, stdout=subprocess.DEVNULL) as run:
        eventually(lambda: checkpoint() >= 100)
        [worker] = [child for child in psutil.Process(run.pid).children() if not gone(child)]
        worker.kill()
    assert run.returncode == 0

    logs = mbt_run("logs", "toy", cwd=tmp_path).stdout
    whole = "".join(store.log(job.name).read_text() for job in store.jobs())
    assert "Finished" in logs
    assert whole.count("\nFinished ") <= len(store.finished()) == len(expected.experiment.steps) + 1
    assert whole.count("Resuming from checkpoint") == 3
    torch.testing.assert_close(
        *(weights_of(s.step(sft) / CHECKPOINT) for s in (store, expected.store)), atol=1e-5, rtol=0
    )


def test_a_filter_that_keeps_no_rows_stops_only_what_needs_it(toy_spec, tmp_path):
    (tmp_path / "train.jsonl").write_text(
        (tmp_path / "train.jsonl").read_text().replace('"answer": "yes"', '"answer": "x"')
    )
    result = mbt_run("apply", toy_spec, "--set", "methods=[base, rs]", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("toy/rs/select failed: The filter kept none of 16 traces") == 1
    assert "Traceback" not in result.stderr
    assert "base" in result.stdout
    [status] = json.loads(mbt_run("status", "--json", cwd=tmp_path).stdout)
    states = {step["name"]: step["state"] for step in status["steps"]}
    assert (states["toy/draft"], states["toy/base/test/score"], states["toy/rs/sft"]) == (
        "finished",
        "finished",
        "blocked",
    )

    port = free_port()

    def experiments():
        with suppress(OSError):
            url = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/search?max_results=9"
            return {found["name"] for found in json.load(urllib.request.urlopen(url))["experiments"]}

    with subprocess.Popen([MBT_RUN, "ui", "--port", str(port)], cwd=tmp_path) as ui:
        try:
            assert eventually(experiments) >= {"toy", "mbt steps"}
        finally:
            for process in [*psutil.Process(ui.pid).children(recursive=True), ui]:
                process.kill()


def test_two_applies_at_once_and_replicas_as_processes_give_the_results_of_one(toy_spec, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a, 81920'; echo '1, GPU-b, 81920'")  # torch sees none
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    apply = [MBT_RUN, "apply", toy_spec, "--set=methods=[base]", "--set=students.toy.replicas=2"]
    runs = [subprocess.Popen([*apply, f"--set=name={name}"], cwd=tmp_path, env=env) for name in "ab"]
    assert [run.wait() for run in runs] == [0, 0]
    store, expected = Store(tmp_path / ".mbt"), Bench(tmp_path / "alone", toy_spec, "methods=[base]").run()
    assert list(store.rows(expected.step("/answer").key)) == expected.rows("/answer")
    assert sorted(job.pods for job in store.jobs() for _ in job.steps) == [1, 1, 1, 2]


def test_a_detached_run_makes_a_second_wait_and_can_be_cancelled(toy_spec, tmp_path):
    def state():
        return json.loads(mbt_run("status", "toy", "--json", cwd=tmp_path).stdout)[0]["state"]

    assert mbt_run("apply", toy_spec, "--detach", "--set", "sft.epochs=9999", cwd=tmp_path).returncode == 0
    try:
        eventually(lambda: state() == "running")
        record = (tmp_path / ".mbt/experiments/toy/experiment.json").read_bytes()
        with subprocess.Popen([MBT_RUN, "apply", toy_spec], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as second:
            first_line = second.stderr.readline()
            second.kill()
        assert "Another run is using" in first_line
        assert (tmp_path / ".mbt/experiments/toy/experiment.json").read_bytes() == record
    finally:
        mbt_run("cancel", "toy", cwd=tmp_path)
    eventually(lambda: not (tmp_path / ".mbt/live.json").exists())
    assert state() == "cancelled"
    assert not Store(tmp_path / ".mbt").failures()
