"""Things break in the middle of real Jobs, and the results are those of an undisturbed run."""

import os
import subprocess
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient, MlflowException

from cluster import NO_MLFLOW, add_gates, control
from faults import Faults, job_of
from mbt_stages.files import read_lines
from mbt_stages.store import CHECKPOINT, Store
from support import Bench, eventually, free_port, weights_of, write_jsonl, write_toy_spec

TRAINING = [
    "methods=[mbt-s]",
    "sft={epochs: 3, learning_rate: 3e-3, checkpoint_minutes: 0, gpus: 1}",
    "grpo={steps: 5, learning_rate: 1e-4, checkpoint_minutes: 0, gpus: 1}",
]


@pytest.fixture(scope="module")
def spec(tmp_path_factory, toy_model):
    return write_toy_spec(tmp_path_factory.mktemp("spec"), toy_model)


@pytest.fixture
def undisturbed(spec, tmp_path):
    def run(ending, *settings):
        bench = Bench(tmp_path / "undisturbed", spec, *settings)
        return bench.run(bench.step(ending).key)

    return run


def assert_same_weights(store, bench, ending, tolerance=1e-6):
    step = bench.step(ending)
    ours, expected = (weights_of(found.step(step.key) / CHECKPOINT) for found in (store, bench.store))
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)
    if start := step.model.weights.step:  # or equal weights would prove nothing
        before = weights_of(bench.store.step(start) / CHECKPOINT)
        assert max((expected[name] - before[name]).abs().max() for name in expected) > 10 * tolerance


def log_of(store, key):
    jobs = [job for job in store.jobs() if any(step.key == key for step in job.steps)]
    return "".join(path.read_text() for job in jobs for path in sorted(store.job_folder(job.name).glob("log-*")))


def test_generation_is_evicted_suspended_killed_and_ends_with_fewer_replicas(lab, faults, spec, undisturbed, tmp_path):
    rows = [{"id": str(i), "question": "no " * (i % 9) + "maybe", "answer": "yes", "context": []} for i in range(400)]
    many = ["methods=[base]", f"datasets.test.path={write_jsonl(tmp_path / 'many.jsonl', rows)}"]
    faults.close("generate", after=21)
    lab.submit(spec, *many, "students.toy.replicas=2")
    expected = undisturbed("/answer", *many)
    key = expected.step("/answer").key

    first, second = faults.held(2)
    job = job_of(first)
    [step] = [step for step in lab.api.status("toy").steps if step.key == key]
    assert (step.state, step.done, step.total, step.seconds_left > 0, step.gpu_hours > 0) == ("running", 40, 400, 1, 1)
    faults.evict(second)
    assert [job_of(pod) for pod in faults.held()] == [job]
    assert first["metadata"]["name"] in [pod["metadata"]["name"] for pod in lab.pods()]
    faults.suspend(job, True)
    lab.says("toy", "It is suspended")
    faults.suspend(job, False)
    first, second = faults.held(2)
    assert (job_of(first), lab.store.failures()) == (job, {})

    lab.submit(spec, *many, "students.toy.replicas=1")
    faults.kill(first)
    faults.kill(second)
    [last] = faults.held()
    assert lab.get("job", job_of(last))["spec"]["completions"] == 1
    lab.says("toy", "Attempt 2 of 3", "status 137")
    written = Counter(row["id"] for row in read_lines(lab.store.attempts(key).glob("*/completions-*.jsonl")))
    assert (len(written), set(written.values())) == (6 * 20, {1})
    faults.open()
    lab.finish("toy")
    assert list(lab.store.rows(key)) == expected.rows("/answer")


def test_sft_is_killed_and_evicted_even_while_saving_and_outlives_the_control_plane(lab, faults, spec, undisturbed):
    faults.close("sft", after=3)
    lab.submit(spec, *TRAINING)
    expected = undisturbed("/sft", *TRAINING)
    key = expected.step("/sft").key

    [pod] = faults.held()
    faults.kill_controller()
    faults.kill(pod)
    [pod] = faults.held()
    control("stop", "kube-apiserver")
    control("start", "kube-apiserver")
    eventually(lambda: subprocess.run(["kubectl", "get", "--raw=/readyz"], env=lab.env).returncode == 0, pause=1)
    faults.close("checkpoint")
    faults.evict(pod)
    [pod] = faults.held()
    lab.install({"site": {"stallMinutes": 61}})
    assert [job["metadata"]["name"] for job in lab.jobs()] == [job_of(pod)]
    faults.kill(pod)
    [pod] = faults.held()
    assert len(list(lab.store.attempts(key).glob("*/checkpoint-*/complete"))) == 1
    assert len(lab.store.failures()[key]) == 2
    faults.suspend(job_of(pod), True)  # so that the next pod finds the gates open
    eventually(lambda: not lab.get("pods", "-l", f"job-name={job_of(pod)}")["items"], pause=0.5)
    faults.suspend(job_of(pod), False)
    [pod] = faults.held()
    faults.evict(pod)
    eventually(lambda: pod["metadata"]["name"] not in str(lab.pods()), pause=0.2)
    faults.open()
    lab.finish("toy", key)
    assert log_of(lab.store, key).count("Resuming from checkpoint-4") == 4
    assert_same_weights(lab.store, expected, "/sft")


@contextmanager
def mlflow_of(lab):
    port = free_port()
    with lab.background("ui", "--port", port):
        client = MlflowClient(f"http://127.0.0.1:{port}")

        def answers():
            with suppress(MlflowException):
                return client.search_experiments()

        eventually(answers, pause=0.5)
        yield client


def test_grpo_is_killed_and_evicted_while_mlflow_is_down(lab, faults, spec, undisturbed, tmp_path):
    lab.call("kubectl", "scale", "deployment/mbt-mlflow", "--replicas=0")
    faults.close("grpo", after=3)
    lab.submit(spec, *TRAINING)
    expected = undisturbed("/answer", *TRAINING)
    key = expected.step("/grpo").key

    faults.kill(*faults.held())
    [pod] = faults.held()
    faults.close("grpo", after=99)
    faults.evict(pod)
    assert not lab.finish("toy", key).in_mlflow
    lab.call("kubectl", "scale", "deployment/mbt-mlflow", "--replicas=1")
    lab.until("toy", lambda status: status.state == "finished" and status.in_mlflow)
    assert (len(lab.store.failures()[key]), log_of(lab.store, key).count("Resuming from checkpoint")) == (1, 2)
    assert_same_weights(lab.store, expected, "/grpo")
    assert list(lab.store.rows(expected.step("/answer").key)) == expected.rows("/answer")

    with mlflow_of(lab) as client:
        [run] = client.search_runs([client.get_experiment_by_name("toy").experiment_id], "params.method = 'mbt-s'")
        losses = client.get_metric_history(run.data.tags["step.toy/mbt-s/grpo"], "loss")
        assert {point.step for point in losses} == set(range(1, 11))
        downloaded = Path(client.download_artifacts(run.info.run_id, CHECKPOINT, str(tmp_path)))
    torch.testing.assert_close(weights_of(downloaded), weights_of(lab.store.step(key) / CHECKPOINT))


def test_sft_and_grpo_are_sharded_over_two_pods_and_lose_one(lab, faults, spec, undisturbed):
    settings = [*TRAINING, "seeds=[1]"]
    faults.close("sft", after=3)
    lab.submit(spec, *settings, "sft.gpus=2", "grpo.gpus=2")
    expected = undisturbed("/grpo", *settings)
    [leader] = faults.held()
    [peer] = [pod for pod in lab.pods() if job_of(pod) == job_of(leader) and pod != leader]
    assert peer["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    faults.evict(peer)
    faults.open()
    lab.finish("toy", expected.step("/grpo").key)
    for ending in ("/sft", "/grpo"):
        key = expected.step(ending).key
        assert "Training state: shard" in log_of(lab.store, key)
        assert key not in lab.store.failures()
        assert_same_weights(lab.store, expected, ending, tolerance=2e-5)
    assert "Resuming from checkpoint" in log_of(lab.store, expected.step("/sft").key)


def test_a_store_that_fills_up_pauses_the_work_until_gc_frees_it(empty, spec, undisturbed):
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    empty.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "small"}, "spec": claim})
    node = Path(os.environ["MBT_K8S_DIR"], "state/init.pid").read_text().strip()
    folder = empty.volume("small")
    subprocess.run(
        ["nsenter", "-t", node, "-m", "mount", "-t", "tmpfs", "-o", "size=16m,mode=777", "none", folder], check=True
    )
    empty.store = Store(folder)
    empty.store.root = root = Path(f"/proc/{node}/root{folder}")
    add_gates(root)
    empty.install({**NO_MLFLOW, "store": {"existingClaim": "small"}})

    faults = Faults(empty)
    faults.close("sft", after=3)
    empty.submit(spec, *TRAINING)
    expected = undisturbed("/sft", *TRAINING)
    faults.held()
    with pytest.raises(OSError, match="No space"):
        empty.store.blob("0" * 64).write_bytes(bytes(2**24))
    faults.open()
    empty.says("toy", "The store is full", "mbt-run gc")
    assert "The store is full" in empty.mbt_run("apply", spec, "--runtime", "kubernetes").stderr
    eventually(lambda: not empty.jobs() and not empty.store.open_jobs(), pause=0.5)  # so `delete` could free its files
    assert "copies of users' files" in empty.mbt_run("gc", "--yes").stdout
    empty.finish("toy", expected.step("/sft").key)
    assert not empty.store.failures()
    assert_same_weights(empty.store, expected, "/sft")
