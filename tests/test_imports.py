"""Traces that were made elsewhere."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import Bench, write_jsonl


@pytest.fixture
def importing(toy_spec, tmp_path):
    def run(method, rows, settings="", last="/select"):
        if not isinstance(rows, str):
            rows = write_jsonl(tmp_path / "traces.jsonl", rows)
        entry = f"methods=[{{method: {method}, traces: {{path: {rows}, {settings}}}}}]"
        bench = Bench(tmp_path / "store", toy_spec, entry, "teacher=null")
        return bench.run(bench.step(last).key)

    return run


def released(number, text, valid=True):
    """In the authors' layout, whose `sample_id` is not the question's id."""
    ids = {"sample_id": str(99 - number), "metadata": {"id": f"train{number}"}}
    return {**ids, "question": "no " * number + "maybe", "refined_trace": text, "response": "draft", "valid": valid}


@pytest.mark.parametrize(("keep", "traces"), [("first", ["one", "two"]), ("all", ["one", "two", "two again"])])
def test_the_authors_layout_trains_with_no_teacher(importing, tmp_path, keep, traces):
    rows = [
        released(2, "bad", False),
        released(2, "two"),
        released(1, "one"),
        released(2, "two again"),
        released(77, "x"),
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    bench = importing("mbt-r-sft", f"{tmp_path}/t.parquet", f"column: refined_trace, keep: {keep}", last="/sft")
    assert [(row["reasoning"], row["final"]) for row in bench.rows("/select")] == [
        (trace, "<answer>yes</answer>") for trace in traces
    ]
    assert bench.store.manifest(bench.step("/sft").key).summary.rows == len(traces)
    assert f"left out 14 of {14 + len(traces)} (no valid trace: 14)" in bench.report().results[0].notes[0]


def test_whole_outputs_meet_our_own_filter(importing):
    responses = [
        "<think>a</think><answer>Yes</answer>",
        "b</think>\n<answer>yes</answer>",
        "<|channel|>analysis<|message|>c<|start|>assistant<|channel|>final<|message|><answer>yes</answer>",
        "analysisdassistantfinal<answer>yes</answer>",
        "<think>e</think><answer>no</answer>",
        "<think>f <answer>yes</answer>",
    ]
    bench = importing("rs", [{"id": f"train{i}", "response": text} for i, text in enumerate(responses)])
    assert [row["reasoning"] for row in bench.rows("/select")] == list("abcd")


def test_a_finished_trace_is_the_same_however_it_was_framed(importing):
    framings = [
        "We see.",
        "<think>\nWe see.\n</think>\n\n<answer>yes</answer>",
        "<think>hidden</think>We see.",
        "<think>We see.</think>**Answer:** <answer>yes</answer>",
        "We see. <answer>yes</answer>",
        "<think>We",
    ]
    rows = [{"question": "NO  " * i + "maybe", "trace": text, "valid": "True"} for i, text in enumerate(framings)]
    bench = importing("mbt-s-sft", [*rows, {"id": "train9", "trace": "We", "finish_reason": "length"}])
    assert [row["reasoning"] for row in bench.rows("/select")] == ["We see."] * 5
    assert bench.store.manifest(bench.step("/select").key).summary.dropped == {"cut off": 2}


def test_a_trace_may_speak_of_answer_tags_and_an_unusable_first_row_gives_way(importing):
    texts = ["", "<think>We", "We reply in <answer> tags. So we do.", "Later."]
    bench = importing("mbt-s-sft", [{"id": "train1", "trace": text} for text in texts])
    assert [row["reasoning"] for row in bench.rows("/select")] == [texts[2]]


def test_reasoning_in_its_own_column_is_found_and_its_lack_is_pointed_out(importing):
    rows = [
        {"id": f"train{i}", "response": "<answer>yes</answer>", "reasoning": r} for i, r in enumerate(["So.", None])
    ]
    bench = importing("distill", rows)
    assert [row["reasoning"] for row in bench.rows("/select")] == ["So.", ""]
    assert "kept 1 of 2 outputs that have an answer and no reasoning" in bench.report().results[0].notes[1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": "train1", "traces": "x"}, "has no column 'trace'. Name the traces' `column`. Did you mean 'traces'?"),
        ({"id": "7", "trace": "x"}, "no valid trace for any training question: 1 rows are about other questions"),
        ({"id": "train1", "question": "Who?", "trace": "x"}, "row 1: its id 'train1' is that of another question"),
        (
            {"id": "train1", "trace": "<think>A</think>We read. We check. So. <answer>x</answer>"},
            "either could be the trace",
        ),
        ({"trace": "x"}, "row 1: it has neither an `id` nor a `question`"),
        ({"id": "train1", "trace": ["x"]}, "row 1: `trace` must be text"),
        ({"id": "train1", "trace": "x", "valid": "perhaps"}, "row 1: its `valid` is 'perhaps'"),
    ],
)
def test_a_file_that_cannot_be_joined_gets_a_message(importing, row, message):
    assert message in importing("mbt-s", [row]).failures()[0]
