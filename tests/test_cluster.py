"""The chart and real Jobs, on a test cluster."""

import csv
import json
import os
from contextlib import suppress

import pytest
from mlflow import MlflowClient, MlflowException
from transformers import AutoModelForCausalLM, AutoTokenizer

from cluster import restricted_namespace
from models import STUDENT
from support import SPECS, eventually, free_port, mbt_run


@pytest.fixture
def empty():
    with restricted_namespace() as space:
        yield space


@pytest.fixture(scope="module")
def lab():
    with restricted_namespace() as space:
        space.install()
        yield space


def test_the_api_server_accepts_every_job_of_table1_under_restricted(empty):
    manifests = mbt_run("render", SPECS / "table1.yaml").stdout
    create = ["kubectl", "create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"]
    assert empty.call(*create, input=manifests).stdout.count("created") == manifests.count("kind: Job") > 30
    with pytest.raises(AssertionError, match="would violate PodSecurity"):
        empty.call(*create, input=manifests.replace("runAsNonRoot: true", "runAsNonRoot: false"))


def test_no_installed_chart(empty):
    result = empty.mbt_run("apply", SPECS / "table1.yaml")
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert f"not installed in namespace '{empty.name}'. Run `helm install" in result.stderr


def test_a_spec_over_real_rows_runs_as_jobs_outlives_the_cli_and_ends_in_mlflow(shared, small_model, lab, tmp_path):
    (tmp_path / "short.jinja").write_text("{{ documents | truncate(300) }}\n{{ question }} Use <answer> tags.")
    (tmp_path / "teach.jinja").write_text("{{ question }} The answer is {{ answer }}. Say so in one short sentence.")
    (tmp_path / "real.yaml").write_text(f"""\
students: {{135m: {STUDENT}}}
teacher: {{model: {STUDENT}, temperature: 0, max_tokens: 40}}
judge: {STUDENT}
datasets:
  train: {{path: {shared}/data/hotpotqa/train.json, limit: 8}}
  hotpotqa: {{path: {shared}/data/hotpotqa/dev_distractor.json, limit: 3}}
  musique: {{path: {shared}/data/musique/ans_dev.jsonl, limit: 3}}
train: train
evaluate: [hotpotqa, musique]
methods: [base, mbt-s]
metrics: [em, f1, llm, len]
prompts: {{student: short.jinja, synthesize: teach.jinja}}
decoding: {{max_tokens: 48}}
sft: {{batch_size: 2, epochs: 2, learning_rate: 5e-4}}
grpo: {{steps: 1, batch_size: 1, group_size: 2, max_tokens: 16}}
""")
    with lab.background("apply", tmp_path / "real.yaml"):
        job = eventually(
            lambda: next((job for job in lab.jobs() if "mbt-runner/model" in job["metadata"]["annotations"]), None)
        )
    assert job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert lab.status("real")["state"] == "running"
    lab.call("kubectl", "delete", "pod", "-l", "app.kubernetes.io/component=controller")

    def ended():
        status = lab.status("real")
        return status if status["state"] in ("finished", "failed") and status["in_mlflow"] else None

    assert eventually(ended, 700, pause=5)["state"] == "finished", lab.mbt_run("status", "real").stdout
    eventually(lambda: not lab.jobs(), pause=1)
    assert "==> 135m/mbt-s/sft" in lab.mbt_run("logs", "real", "sft").stdout
    again = lab.mbt_run("apply", tmp_path / "real.yaml")
    assert (again.returncode, "0 to run" in again.stderr, "musique" in again.stdout) == (0, True, True)

    table = list(csv.DictReader(lab.mbt_run("report", "real", "--format", "csv").stdout.splitlines()))
    assert len(table) == 2 * 2 * 5
    port = free_port()
    with lab.background("ui", "--port", port):
        client = MlflowClient(f"http://127.0.0.1:{port}")

        def experiment():
            with suppress(MlflowException):
                return client.get_experiment_by_name("real")

        runs = {run.data.params["method"]: run for run in client.search_runs([eventually(experiment).experiment_id])}
        for row in table:
            logged = runs[row["method"]].data.metrics[f"{row['dataset']}/{row['metric']}"]
            assert logged == pytest.approx(float(row["value"]), abs=1e-3)
        assert len(client.get_metric_history(runs["mbt-s"].data.tags["step.135m/mbt-s/sft"], "loss")) >= 2
        folder = client.download_artifacts(runs["mbt-s"].info.run_id, "model", str(tmp_path))
    tuned, base = (AutoModelForCausalLM.from_pretrained(path) for path in (folder, small_model))
    assert not tuned.lm_head.weight.equal(base.lm_head.weight)
    assert AutoTokenizer.from_pretrained(folder).chat_template


def test_a_user_needs_only_to_list_pods_and_forward_ports(lab, tmp_path):
    lab.call("kubectl", "create", "serviceaccount", "user")
    config = json.loads(lab.call("kubectl", "config", "view", "--raw", "--minify", "-o", "json").stdout)
    config["users"][0]["user"] = {"token": lab.call("kubectl", "create", "token", "user").stdout.strip()}
    config["contexts"][0]["context"]["namespace"] = lab.name
    (tmp_path / "config").write_text(json.dumps(config))

    def status():
        return mbt_run("status", cwd=tmp_path, env={**os.environ, "KUBECONFIG": str(tmp_path / "config")})

    for name, verbs, resource in [("see", "list", "pods"), ("reach", "get,create", "pods/portforward")]:
        assert "Ask the cluster's admin for access" in status().stderr
        lab.call("kubectl", "create", "role", name, f"--verb={verbs}", f"--resource={resource}")
        lab.call("kubectl", "create", "rolebinding", name, f"--role={name}", f"--serviceaccount={lab.name}:user")
    assert status().returncode == 0


def test_a_job_that_cannot_start_is_explained_and_can_be_cancelled(lab, toy_spec):
    lab.install("site.image=localhost/absent:1")
    assert lab.mbt_run("apply", toy_spec, "--runtime", "kubernetes", "--detach").returncode == 0
    eventually(lambda: any("image cannot be pulled" in step["detail"] for step in lab.status("toy")["steps"]), pause=1)
    assert lab.mbt_run("cancel", "toy").returncode == 0
    eventually(lambda: not lab.jobs(), pause=1)
    assert lab.status("toy")["state"] == "cancelled"
