"""Pins and hub datasets, through the real clients, against a small hub on loopback."""

import io
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import snapshot_download

from hub import CARD, serving
from mbt_stages.attempt import Attempt
from mbt_stages.stages import download
from mbt_stages.store import CHECKPOINT, Store
from support import mbt_run, trivial_experiment


def parquet(answer):
    row = {"id": "1", "question": "Q", "answer": answer, "context": {"title": ["T"], "sentences": [["s"]]}}
    data = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([row]), data)
    return data.getvalue()


COMMITS = {
    commit: {"README.md": f"---\n{json.dumps(CARD)}\n---\n".encode(), "dev.parquet": parquet(answer)}
    for commit, answer in (("a" * 40, "yes"), ("b" * 40, "no"))
}


TEXT_FILES = {
    "test.csv": b"question,answer\nWhich agent?,007\nWhich continent?,NA\n",
    "more/dates.jsonl": b'{"question": "When?", "answer": "1999-01-02"}',
}


@pytest.fixture
def hub(toy_spec, tmp_path):
    with serving({"lab/qa": COMMITS, "lab/text": {"c" * 40: TEXT_FILES}}) as server:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf")}
        env |= {"HF_HUB_DISABLE_XET": "1", "HF_DATASETS_OFFLINE": "0"}
        source = ["--set", "datasets.test={hub: lab/qa, config: distractor, split: validation}", "--only", "base"]
        server.run = lambda command, *more: mbt_run(command, toy_spec, *source, *more, cwd=tmp_path, env=env)
        server.env = env
        yield server


def test_a_branch_is_pinned_at_first_use_and_moves_only_on_update(hub, tmp_path):
    def answers():
        store = Store(tmp_path / ".mbt")
        return sorted(row["answer"] for key in store.finished() if key.startswith("load") for row in store.rows(key))

    assert hub.run("plan").returncode == 0
    assert not (tmp_path / ".mbt").exists()
    first = hub.run("apply")
    assert (first.returncode, answers()) == (0, ["yes"]), first.stderr
    hub.main = "b" * 40
    assert "0 to run" in hub.run("apply").stderr
    assert (hub.run("apply", "--update").returncode, answers()) == (0, ["no", "yes"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            "students.toy.model=lab/nothing",
            "The hub has no model lab/nothing that may be read from here. Check the name",
        ),
        ("students.toy.model=lab/gated", "The model lab/gated is gated. Accept its terms"),
        ("students.toy.model=lab/qa", "has no .safetensors weights"),
        ("datasets.test.hub=lab/nothing", "The hub has no dataset lab/nothing"),
        ("datasets.test.split=test", "lab/qa could not be loaded. Check its `config` and `split`"),
    ],
)
def test_what_the_hub_lacks_gets_one_message(hub, change, message):
    result = hub.run("apply", "--set", change)
    assert (result.returncode, result.stderr.count(message)) == (1, 1), result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("source", "answers"), [("split: test", ["007", "NA"]), ("file: more/dates.jsonl", ["1999-01-02"])]
)
def test_text_files_on_the_hub_are_read_as_local_ones_are(hub, source, answers):
    result = hub.run("preview", "--set", "datasets.test=null", "--set", f"datasets.test={{hub: lab/text, {source}}}")
    assert re.findall("Accepted: (.*)", result.stdout) == answers, result.stderr


def test_preview_streams_a_parquet_dataset(hub):
    assert "Question 1. Accepted: yes" in hub.run("preview").stdout


def test_an_offline_cache_serves_a_dataset_that_the_hubs_own_command_fetched(hub, tmp_path):
    fetch = [Path(sys.executable).with_name("hf"), "download", "lab/qa", "--repo-type=dataset"]
    subprocess.run(fetch, env=hub.env, check=True, capture_output=True)
    script = """
from mbt_runner.pins import look_up
from mbt_stages.data.sources import Source, records_of
commit = look_up("dataset", "lab/qa", "main").commit
source = Source(name="", hub="lab/qa", commit=commit, config="distractor", split="validation")
print(commit, next(records_of(source, None)).fields)
"""
    run = subprocess.run(
        [sys.executable, "-c", script], env=hub.env | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True
    )
    assert run.stdout.startswith("a" * 40) and "'answer': 'yes'" in run.stdout, run.stderr


def test_a_download_goes_on_from_the_files_that_an_earlier_attempt_finished(tmp_path, monkeypatch):
    files, store = {"config.json": b"{}", "model.safetensors": b"weights", "model.onnx": b"unused"}, Store(tmp_path)
    [step] = trivial_experiment("x", 1).steps.values()
    first, second = (Attempt(store, "job", step, store.attempts(step.key) / name, None) for name in "12")
    for folder in (first.output / CHECKPOINT, second.output):
        folder.mkdir(parents=True)
    (first.output / CHECKPOINT / "model.safetensors").write_bytes(b"weights")
    with serving({"lab/toy": {"c" * 40: files}}) as server:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            "huggingface_hub.snapshot_download", partial(snapshot_download, endpoint=server.url, token=False)
        )
        download.run(download.Download(hub="lab/toy", commit="c" * 40, size=7), second)
    assert list(server.downloads) == ["config.json"]
    assert sorted(path.name for path in (second.output / CHECKPOINT).iterdir()) == ["config.json", "model.safetensors"]
