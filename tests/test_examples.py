"""The example specs, with real stages on the toy model. test_engines.py runs the hosted teacher's."""

import csv
import json
import re

import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

from mbt_stages.files import read_lines
from mbt_stages.stages import generate
from mbt_stages.store import CHECKPOINT, METRICS
from support import SPECS, Bench, Script, mbt_run, small, weights_of, write_toy_spec

EXAMPLES = SPECS / "examples"


def table(bench):
    assert not bench.failures()
    [result] = bench.report().results
    return {
        row.method: {name: found.value for name, found in row.values[result.datasets[0]].items()} for row in result.rows
    }


def test_own_data(toy_spec, tmp_path):
    changes = [
        text for text in small(toy_spec, "135m") if not text.startswith(("datasets", "train", "evaluate", "overlap"))
    ]
    bench = Bench(tmp_path / "store", EXAMPLES / "own-data.yaml", *changes, "sft.epochs=1", "metrics=[em]").run()
    assert list(table(bench)) == ["base", "mbt-s-sft"]
    with (EXAMPLES / "test.csv").open() as file:
        notes = [row["notes"] for row in csv.DictReader(file)]
    assert [row["passages"][0]["text"] for row in bench.rows("data/mine")] == notes


def test_no_teacher(toy_spec, tmp_path):
    changes = [*small(toy_spec, "135m", teacher=False), "teacher.temperature=1", "sft.epochs=20"]
    bench = Bench(tmp_path / "store", EXAMPLES / "no-teacher.yaml", *changes).run()
    scores = table(bench)
    assert min(scores[f"round {number}"]["em"] for number in (1, 2, 3)) > scores["base"]["em"]
    assert bench.step("round 1/rewrite").model.weights.step == bench.step("round 1/sft").key


def test_phase_ablation(toy_spec, tmp_path):
    changes = [*small(toy_spec, "0.6b"), "sft.epochs=1", "metrics=[em, len]"]
    bench = Bench(tmp_path / "store", EXAMPLES / "phase-ablation.yaml", *changes).run()
    assert len(table(bench)) == 7
    asked = (bench.store.step(bench.step("no planning/synthesize").key) / "samples.md").read_text()
    assert ("2. Execution" in asked, "Planning" in asked) == (True, False)


@pytest.fixture(scope="module")
def rewarded(tmp_path_factory, toy_model):
    folder = tmp_path_factory.mktemp("reward")
    return Bench(folder / ".mbt", EXAMPLES / "own-reward.yaml", *small(write_toy_spec(folder, toy_model), "135m")).run()


def test_own_reward(rewarded):
    assert {row["doubts"] > 0 for row in table(rewarded).values()} == {True}  # "maybe" is one of the toy's words
    own, usual = (rewarded.store.step(rewarded.step(f"{row}/grpo").key) for row in ("length penalty", "mbt-s"))
    batches = [point["values"] for point in read_lines([own / METRICS]) if "reward" in point["values"]]
    assert [batch["reward"] for batch in batches] == pytest.approx([b["f1"] - 0.002 * b["tokens"] for b in batches])
    assert (len(batches), rewarded.step("length penalty/grpo").model) == (2, rewarded.step("mbt-s/grpo").model)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(weights_of(own / CHECKPOINT), weights_of(usual / CHECKPOINT), atol=0, rtol=0)


def export(bench, out, *options):
    return mbt_run("export", "own-reward", "--store", bench.store.root, "--out", out, *options)


def test_an_exported_model_loads_has_a_card_and_can_be_a_row(rewarded, toy_spec, tmp_path):
    out = tmp_path / "tuned"
    assert export(rewarded, out, "--only", "length penalty").returncode == 0
    assert AutoTokenizer.from_pretrained(out).chat_template
    stored = rewarded.store.step(rewarded.step("length penalty/grpo").key) / CHECKPOINT
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(out).state_dict(), weights_of(stored), atol=0, rtol=0
    )
    card, em = ModelCard.load(out / "README.md"), table(rewarded)["length penalty"]["em"]
    assert card.data.library_name == "transformers"
    for fact in (r"reward reward.py:short\_and\_right", "train.jsonl, SHA-256", "    QUESTION", f"{em:.2f}"):
        assert fact in card.text
    assert str(tmp_path.parent) not in card.content
    again = Bench(tmp_path / "store", toy_spec, f"methods=[{{model: {{model: {out}, dtype: float32}}}}]").run()
    assert again.rows("tuned/test/answer") == rewarded.rows("length penalty/test/answer")


def test_exported_results_give_the_table_and_exported_traces_can_be_trained_on(rewarded, toy_spec, tmp_path):
    assert export(rewarded, tmp_path / "out", "--only", "mbt-s", "--format", "parquet").returncode == 0
    results, values = pq.read_table(tmp_path / "out/results-test.parquet").to_pydict(), table(rewarded)["mbt-s"]
    means = [sum(results[name]) / 12 for name in ("em", "tokens", "own_doubts")]
    assert (means, results["question"][1]) == (
        pytest.approx([values["em"] / 100, values["len"], values["doubts"]]),
        "no maybe",
    )
    again = Bench(tmp_path / "store", toy_spec, f"methods=[{{method: mbt-s, traces: {tmp_path}/out/traces.parquet}}]")
    assert again.run(again.step("/select").key).rows("/select") == rewarded.rows("mbt-s/select")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "There are 3: 135m mbt-s, 135m length"),
        (["--only", "base"], "no row with a tuned"),
        (["--seed", "4"], "no seed 4"),
    ],
)
def test_an_export_that_cannot_be_made_writes_nothing(rewarded, tmp_path, options, message):
    assert (message in export(rewarded, tmp_path / "out", *options).stderr, list(tmp_path.iterdir())) == (True, [])


def test_an_export_overwrites_nothing(rewarded, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "is not empty" in export(rewarded, tmp_path, "--only", "mbt-s").stderr
    assert (tmp_path / "README.md").read_text() == "mine"


def test_preview_shows_what_the_stage_sends_with_its_tokens(toy_spec, toy_model, tmp_path):
    bench, script = Bench(tmp_path / "store", toy_spec), Script(lambda *_: {"final": "x"})
    generate.run(*bench.attempt("teacher/synthesize", engine=script))
    tokenizer = AutoTokenizer.from_pretrained(toy_model)
    texts = [
        tokenizer.apply_chat_template(r.messages, tokenize=False, add_generation_prompt=True) for r in script.asked
    ]
    counts = [len(tokenizer.encode(text)) for text in texts]
    (tmp_path / "test.jsonl").write_text(json.dumps({"question": "\x1b[2J [bold]x", "answer": "007"}))
    judge = "judge={model: big, endpoint: 'https://judge.example.org/v1', context: 20}"
    shown = mbt_run("preview", toy_spec, "--set", judge, cwd=tmp_path).stdout
    assert f"{texts[1]}\n{toy_model.name}: {counts[1]} of 512 tokens. The longest prompt has {max(counts)}." in shown
    assert "Accepted: 007\n\\x1b[2J [bold]x <end> maybe" in shown
    assert re.search(
        r"\[user\]\nGrade.*\[the student's answer\].*big: \d+ of 20 tokens, by another.*too long", shown, re.DOTALL
    )
    assert not (tmp_path / ".mbt").exists()
