"""What users who have only the chart's Role can do, and cannot do to each other or to the cluster."""

import csv
import shutil
import subprocess
from pathlib import Path

import pytest

from mbt_stages.files import read_lines
from mbt_stages.store import CHECKPOINT, METRICS
from models import STUDENT
from support import SPECS, eventually

ON_CLUSTER = ["--runtime", "kubernetes"]


def test_helm_test_passes_and_the_role_gives_no_more_than_the_command_needs(lab):
    assert "Store: ok\nController: ok\nMLflow: ok" in lab.call("helm", "test", "mbt", "--logs").stdout
    asked = [
        "create pods --subresource=exec",
        "get pods --subresource=log",
        "get secrets",
        "create jobs",
        "create pods",
    ]
    for request in asked:
        answer = subprocess.run(
            ["kubectl", "auth", "can-i", *request.split()], env=lab.env_of("ada"), capture_output=True
        )
        assert answer.stdout.strip() == b"no"


def test_real_models_from_an_offline_cache_on_real_rows_with_every_command(shared, small_model, lab, faults, tmp_path):
    (tmp_path / "short.jinja").write_text("{{ documents | truncate(300) }}\n{{ question }} Use <answer> tags.")
    (spec := tmp_path / "real.yaml").write_text(f"""\
students: {{135m: {STUDENT}}}
datasets:
  hotpotqa: {{path: {shared}/data/hotpotqa/dev_distractor.json, limit: 3}}
  musique: {{path: {shared}/data/musique/ans_dev.jsonl, limit: 3}}
evaluate: [hotpotqa, musique]
methods: [{{method: base, label: "x\\" }}, hostPID: true #{{{{ 1 }}}}$(HOME)"}}]
metrics: [em, len]
prompts: {{student: short.jinja}}
decoding: {{max_tokens: 16}}
""")
    assert "to run" in lab.mbt_run("plan", spec).stdout
    faults.close("generate")
    with lab.background("apply", spec):  # the laptop closes
        [pod] = faults.held()
    assert "hostPID" not in pod["spec"]
    assert [volume["name"] for volume in pod["spec"]["volumes"]] == ["store", "scratch", "shared-memory", "hub"]
    assert "real: running, 3 of 7 steps finished" in lab.mbt_run("status").stdout
    faults.open()
    again = lab.mbt_run("apply", spec)
    assert (again.returncode, "musique" in again.stdout) == (0, True), again.stderr
    assert "Finished 3 rows" in lab.mbt_run("logs", "real", "answer").stdout
    table = csv.DictReader(lab.mbt_run("report", "real", "--format", "csv").stdout.splitlines())
    assert [0 < float(row["value"]) <= 16 for row in table if row["metric"] == "len"] == [True, True]

    assert "musique/answer" not in lab.mbt_run("gc").stdout
    assert lab.mbt_run("delete", spec).returncode == 0
    eventually(lambda: not lab.jobs(), pause=0.5)
    finished = lab.store.finished()
    assert ("musique/answer" in lab.mbt_run("gc").stdout, lab.store.finished()) == (True, finished)


def test_two_users_share_steps_and_neither_stops_the_other(lab, faults, toy_spec):
    common = [toy_spec, *ON_CLUSTER, "--set", "methods=[base]", "--set", "decoding.max_tokens=7"]
    faults.close("generate", after=3)
    with (
        lab.background("apply", *common, "--detach") as adas,
        lab.background("apply", *common, "--set", "name=bobs", "--set", "seeds=[0, 1]", user="bob") as bobs,
    ):
        assert adas.wait() == 0
        faults.held()
        clash = lab.mbt_run("apply", *common, "--set", "name=bobs")
        assert (
            clash.returncode,
            "serviceaccount:" in clash.stderr,
            "applied another spec as 'bobs'" in clash.stderr,
        ) == (1, 1, 1)
        assert "goes on for" in lab.mbt_run("cancel", "bobs").stderr
        assert "Cancelled toy" in lab.mbt_run("cancel", "toy").stderr
        lab.until("toy", lambda status: status.state == "cancelled")
        faults.open()
        assert bobs.wait() == 0, bobs.stderr.read()
    shared_key = next(step.key for step in lab.api.status("toy").steps if step.stage == "generate")
    assert [step.key for job in lab.store.jobs() for step in job.steps].count(shared_key) == 1
    assert lab.api.status("toy").state == "finished"


def test_editing_a_reward_reruns_only_grpo_and_what_follows_and_the_results_come_out(lab, toy_spec, tmp_path):
    reward = Path(shutil.copy(SPECS / "examples/reward.py", tmp_path))
    spec = [toy_spec, *ON_CLUSTER, "--set=methods=[mbt-s]", f"--set=grpo.reward={reward}:short_and_right"]

    def apply(penalty):
        before, result = lab.store.finished(), lab.mbt_run("apply", *spec)
        assert result.returncode == 0, result.stderr
        [cell] = lab.api.experiment("toy").cells
        [*_, last] = (
            p["values"] for p in read_lines([lab.store.step(cell.checkpoint) / METRICS]) if "f1" in p["values"]
        )
        assert last["reward"] == pytest.approx(last["f1"] - penalty * last["tokens"])
        return sorted(key.partition("-")[0] for key in lab.store.finished() - before), cell

    apply(0.002)
    reward.write_text(reward.read_text().replace("0.002", "0.05"))
    stages, cell = apply(0.05)
    assert stages == ["check", "generate", "grpo", "score"]

    assert lab.mbt_run("export", "toy", "--out", tmp_path / "out").returncode == 0
    for path in (lab.store.step(cell.checkpoint) / CHECKPOINT).iterdir():
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()
    logged = {path.read_text() for path in (lab.store.root / "mlflow/artifacts").rglob("report.html")}
    for page in (lab.mbt_run("report", "toy", "--format", "html").stdout, *logged):
        assert 'id="question-0-0"' in page
    assert (lab.store.root / "experiments/toy/report.html").read_text() in logged


def test_a_model_may_not_run_its_own_code_by_default(lab, toy_spec):
    result = lab.mbt_run("apply", toy_spec, *ON_CLUSTER, "--set", "students.toy.trust_remote_code=true")
    assert (result.returncode, "site.allowRemoteCode" in result.stderr, lab.api.names()) == (1, True, [])
