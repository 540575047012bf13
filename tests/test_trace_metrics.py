"""Lengths, RRP, MQI and answer inclusion, from scripted outputs and verdicts to the report. Each is worked out here."""

import json

import pytest

from mbt_stages.engines.interface import PROMPT_TOO_LONG
from support import write_jsonl


def output(sizes, answer, tokens, word="Hmm"):
    """A trace with this many sentences in each paragraph."""
    trace = "\n\n".join(" ".join([f"{word} {tokens}."] * size) for size in sizes)
    return {"reasoning": trace, "final": f"<answer>{answer}</answer>", "tokens": tokens}


LOOP = {"reasoning": "Yes. " * 50, "cut_off": True, "tokens": 1000}
BASE = [output([4], "yes", 100), output([2, 4], "no", 200), LOOP, output([5], "no", 300), output([5], "no", 200)]
OTHER = [
    output([1, 3, 2, 4], "yes", 50, "Yes"),
    output([2, 2], "no", 100, "Yes"),
    LOOP,
    output([], "indeed", 10),
    output([3], "no", 240),
]
PHASES = {"phase1": True, "phase2": False, "phase3": True, "phase4": False, "phase5": False}
VERDICTS = {
    " 50.": {
        "reached": {"p1": "progress", "p2": "progress", "p3": "redundant", "p4": "verification", "reached": 2},
        "level": {**PHASES, "phase5": True, "level": 4},
        "included": {"included": True},
    },
    "Yes 100.": {
        "reached": {"p1": "progress", "p2": "redundant", "reached": 0},
        "level": {**PHASES, "level": 2},
        "included": {"included": True},
    },
}


def reply(request, _):
    if not request.json_schema:
        return (OTHER if len(request.messages) == 2 else BASE)[int(request.id)]
    text, fields = request.messages[0]["content"], list(request.json_schema["properties"])
    if fields == ["verdict"]:
        return {"final": json.dumps({"verdict": "incorrect" if "Predicted answer: no" in text else "correct"})}
    if " 240." in text or "Yes. Yes." in text:
        return {"error": PROMPT_TOO_LONG}
    plain = {"reached": {**dict.fromkeys(fields, "progress"), "reached": 1}, "level": {**PHASES, "level": 1}}
    chosen = next((found for mark, found in VERDICTS.items() if mark in text), plain)
    return {"final": json.dumps(chosen.get(fields[-1], {"included": False}))}


@pytest.fixture
def measure(scripted, tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [{"id": i, "question": "Q", "answer": "yes", "context": []} for i in range(5)])

    def run(metrics, *changes):
        bench, _ = scripted(reply, "methods=[base, prompt]", f"metrics=[{metrics}]", "max_failed_share=0.4", *changes)
        [result] = bench.run().report().results
        values = {name: (pytest.approx(e.value), e.n) for name, e in result.rows[1].values["test"].items()}
        return {name: value for name, value in values.items() if name != "no_answer"}, result.notes or bench.failures()

    return run


def test_the_four_lengths_split_by_the_judge_or_else_by_em(measure):
    metrics = "len, len_valid, len_correct, len_incorrect"
    both = {"len": (280, 5), "len_valid": (100, 4)}
    assert measure(metrics)[0] == both | {"len_correct": (30, 2), "len_incorrect": (1340 / 3, 3)}
    assert measure(metrics, "judge=null")[0] == both | {"len_correct": (50, 1), "len_incorrect": (1350 / 4, 4)}


def test_rrp(measure):
    values, notes = measure("arrival, redundancy, rrp, arrival_la, redundancy_la, rrp_la")
    # Two traces are judged. Of 10 sentences, 4 lead to the answer and 2 are redundant. Of 4, all and 2.
    # Base's valid traces have (4 + 6 + 5 + 5) / 4 = 5 sentences, so both have a length-aware 4/5 and 2/5.
    assert values == {
        "arrival": ((0.4 + 1) / 2, 2),
        "redundancy": ((0.2 + 0.5) / 2, 2),
        "rrp": ((24 / 35 + 0) / 2, 2),
        "arrival_la": (0.8, 2),
        "redundancy_la": (0.4, 2),
        "rrp_la": (2 * 0.2 * 0.6 / 0.8, 2),
    }
    assert (
        "toy/prompt/test/rrp left out 3 of 5 (degenerate: 1, no reasoning: 1, prompt too long for the judge: 1)"
        in notes
    )


def test_mqi(measure):
    values, _ = measure("l_obs, mqi, mqi_per_sample, phase1, phase2, phase5")
    # Levels 4, 2 and, with no reasoning, 0, at 50, 100 and 10 tokens. Valid lengths are 200 for base and 100 here.
    assert values == {
        "l_obs": (2, 3),
        "mqi": (2 * 200 / 100, 3),
        "mqi_per_sample": ((4 * 200 / 50 + 2 * 200 / 100 + 0) / 3, 3),
        "phase1": (200 / 3, 3),
        "phase2": (0, 3),
        "phase5": (100 / 3, 3),
    }


def test_answer_inclusion(measure):
    metrics = "substring_correct, substring_incorrect, included_correct, included_incorrect"
    values, notes = measure(metrics, "max_failed_share=0.25")  # the loop is too long as well, but fails nothing
    assert values == {
        "substring_correct": (50, 2),
        "substring_incorrect": (200 / 3, 3),
        "included_correct": (50, 2),
        "included_incorrect": (100, 1),
    }
    assert "toy/prompt/test/inclusion left out 2 of 5 (prompt too long for the judge: 2)" in notes


def test_too_many_long_traces_fail_the_step(measure):
    values, notes = measure("l_obs", "max_failed_share=0.05")
    assert (values, notes[-1]) == ({}, "toy/prompt/test/mqi failed")
