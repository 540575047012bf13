import json
import os
import socket
import subprocess
import sys

import pytest

from support import SPECS, Bench, mbt_run, write_jsonl


def assert_one_message(result, message):
    assert (result.returncode, result.stdout) == (1, "")
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["apply", "toy.yaml", "--set", "sft.epoch=1"], "sft.epoch: unknown key. Did you mean 'epochs'?"),
        (["apply", "gone.yaml"], "Cannot read gone.yaml: No such file or directory. Check the path."),
        (["apply", "toy.yaml", "--set", "datasets.test.path=gone.json"], "there is no file"),
        (["apply", "toy.yaml", "--set", "students.toy=lab/unknown"], "there is no local copy of the model lab/unknown"),
        (["apply", "toy.yaml", "--runtime", "kubernetes"], "No cluster is set up"),
        (["apply", SPECS / "table1.yaml", "--store", "x"], "Add --runtime local"),
        (["apply", "toy.yaml", "-n", "lab"], "Add --runtime kubernetes"),
        (["apply", "toy.yaml", "--set", "datasets.test.path=~typo/x.json"], "there is no file"),
        (["report", "toy.yaml"], "No experiment 'toy' has been applied here. Run `mbt-run apply` first."),
        (["ui", "toy.yaml", "--port", "45871"], "has no results yet"),
        (["score", "gone.json"], "gone.json: No such file or directory"),
        (["score", "test.jsonl"], "row 1: it has neither a `prediction`"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(toy_spec, tmp_path, arguments, message):
    before = set(tmp_path.iterdir())
    assert_one_message(mbt_run(*arguments, cwd=tmp_path, env={**os.environ, "HF_HUB_OFFLINE": "1"}), message)
    assert set(tmp_path.iterdir()) == before


def test_an_unreachable_cluster(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{closed.getsockname()[1]}"
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        result = mbt_run("apply", SPECS / "table1.yaml", env={**os.environ, "KUBECONFIG": str(tmp_path / "config")})
    assert_one_message(result, f"The cluster at {server} cannot be reached")


def without_extras(*arguments, cwd):
    """Runs the command as a plain install would: importing any library of an extra fails."""
    hidden = ["torch", "transformers", "trl", "datasets", "mlflow", "openai", "llguidance", "pandas"]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); from mbt_runner.cli.main import main; main()"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, cwd=cwd)


def test_a_missing_extra(toy_spec, tmp_path):
    assert_one_message(without_extras("apply", toy_spec, cwd=tmp_path), "needs the `local` extra")


def test_a_plain_install_plans_renders_and_reports(toy_spec, tmp_path):
    Bench(tmp_path / ".mbt", toy_spec).run()
    for command in ("validate", "plan", "render", "status", "report"):
        result = without_extras(command, toy_spec, cwd=tmp_path)
        assert (result.returncode, result.stderr) == (0, "")
        assert "toy" in result.stdout


def test_plan_says_what_is_reused_and_why_the_rest_runs(toy_spec, tmp_path):
    Bench(tmp_path / ".mbt", toy_spec).run()
    plan = json.loads(mbt_run("plan", toy_spec, "--json", "--set", "sft.learning_rate=1e-3", cwd=tmp_path).stdout)
    assert plan["cells"] == [{"scale": "toy", "method": method, "seed": 0} for method in ("base", "mbt-s-sft")]
    assert {step["name"]: step["reason"] for step in plan["steps"] if step["state"] != "cached"} == {
        "toy/mbt-s-sft/sft": "learning_rate: 0.01 -> 0.001",
        "toy/mbt-s-sft/test/answer": "toy/mbt-s-sft/sft changed",
        "toy/mbt-s-sft/test/score": "toy/mbt-s-sft/test/answer changed",
    }
    assert [(job["model"], job["gpus"], len(job["steps"])) for job in plan["jobs"][1:]] == [
        ("toy/mbt-s-sft/sft", 1, 1),
        (None, 0, 1),
    ]


def test_a_plan_of_two_specs_names_a_shared_step_as_its_job_does(toy_spec, tmp_path):
    (tmp_path / "other.yaml").write_text("extends: toy.yaml\nmethods: [{method: base, label: plain}]")
    plan = json.loads(mbt_run("plan", toy_spec, "other.yaml", "--json", cwd=tmp_path).stdout)
    assert {step["name"] for step in plan["steps"]} == {name for job in plan["jobs"] for name in job["steps"]}


def test_plan_goes_on_without_a_hub_or_a_cluster(tmp_path):
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = mbt_run("plan", SPECS / "table1.yaml", "--json", env=env)
    plan = json.loads(result.stdout)
    assert {(step["state"], step["key"]) for step in plan["steps"]} == {("unknown", None)}
    assert len(plan["cells"]) == 24
    assert "Qwen/Qwen3-4B" in result.stderr


def test_applying_part_of_a_spec_keeps_the_other_rows_in_the_report(toy_spec, tmp_path):
    Bench(tmp_path / ".mbt", toy_spec).run()
    assert mbt_run("apply", toy_spec, "--only", "base", cwd=tmp_path).returncode == 0
    assert "toy,mbt-s-sft,test,em" in mbt_run("report", "toy", "--format", "csv", cwd=tmp_path).stdout
    changed = mbt_run("report", toy_spec, "--set", "sft.epochs=1", "--skip", "base", cwd=tmp_path)
    assert "not the one last applied" in changed.stderr
    assert "base" not in changed.stdout
    assert "not the one" in mbt_run("report", toy_spec, "--set", "methods.1.grpo=false", cwd=tmp_path).stderr

    # Rows from other questions must not stand beside new ones.
    (tmp_path / "test.jsonl").write_text((tmp_path / "train.jsonl").read_text())
    Bench(tmp_path / ".mbt", toy_spec, "methods=[base]", "name=other").run()
    assert mbt_run("apply", toy_spec, "--only", "base", cwd=tmp_path).returncode == 0
    assert "mbt-s-sft" not in mbt_run("report", "toy", "--format", "csv", cwd=tmp_path).stdout


def test_score(tmp_path):
    rows = [
        {"prediction": "the U.S.", "answer": "United States", "aliases": ["US"]},
        {"response": "<think><answer>7</answer></think><answer>about 42</answer>", "answer": 42},
        {"response": "<think><answer>Paris</answer>", "answer": "Paris"},
        {"prediction": None, "answer": "None"},
    ]
    result = json.loads(mbt_run("score", write_jsonl(tmp_path / "rows.jsonl", rows), "--json").stdout)
    assert result == {"em": 25, "f1": pytest.approx(100 * (1 + 2 / 3) / 4), "no_answer": 50, "n": 4}


def test_the_schema_allows_the_short_forms():
    schema = json.loads(mbt_run("schema").stdout)
    assert {"type": "string"} in schema["properties"]["methods"]["items"]["anyOf"]
    assert schema["$defs"]["SftOptions"]["properties"]["learning_rate"]["default"] == 1e-4
    assert schema["additionalProperties"] is False
