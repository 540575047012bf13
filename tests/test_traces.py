import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbt_stages.leaks import find_leak
from mbt_stages.traces import paragraphs, sentences, trace_and_final
from support import read_jsonl


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("", 0),
        ("No full stop", 1),
        ('It is Paris. Is it? "Yes!" We stop.', 4),
        ("J. K. Rowling met Dr. Smith in St. Louis, e.g. On tour.", 1),
        ("It costs 3.50 in the U.S. and more here. It opened in 1999. Good.", 3),
        ("Plan:\n1. Find the film.\n2. Find its director\n- done", 4),
        ("是巴黎。对吗\N{FULLWIDTH QUESTION MARK}对。", 3),
    ],
)
def test_sentences(text, count):
    assert len(sentences(text)) == count


@given(st.text('aB.!?" \n\r1'))
def test_sentences_give_the_text_back_and_paragraphs_part_between_them(text):
    assert "".join(sentences(text)) == text.strip()
    assert all(sentence.strip() for sentence in sentences(text))
    assert sum(len(sentences(paragraph)) for paragraph in paragraphs(text)) == len(sentences(text))


def test_real_traces_split_whole(shared):
    for row in read_jsonl(shared / "data/traces/r1-distill-qwen-32b_math_missing_premise.jsonl"):
        trace = row["model_answer"].strip()
        assert "".join(sentences(trace)) == trace
        assert len(sentences(trace)) >= len(paragraphs(trace)) > 0


def test_a_trace_never_holds_the_answer_itself():
    assert trace_and_final({"reasoning": "r", "final": "So <answer>x</answer>"}) == ("r", "So <answer>x</answer>")
    assert trace_and_final({"reasoning": "", "final": "So <answer>x</answer>"}) == ("So", "<answer>x</answer>")
    assert trace_and_final({"reasoning": "", "final": "<answer>x</answer>"}) == ("", "<answer>x</answer>")


@pytest.mark.parametrize(
    ("trace", "passage", "leaks"),
    [
        ("This matches the provided answer.", "", True),
        ("We are told that the answer is Paris.", "", True),
        ("The answer given in the prompt holds.", "", True),
        ("The draft overlooked Document 3.", "", True),
        ("The draft claims he was a pick.", "He went in the 1990 NBA draft.", True),
        ("He went first in the draft.", "He went in the 1990 NBA draft.", False),
        ("The correct answer provided is Paris.", "", True),
        ("That agrees with the expected answer.", "", True),
        ("The expected answer is a year.", "", False),
        ("Given the documents, the correct answer is Paris.", "", False),
        ("The answer given by Document 2 is Paris.", "", False),
    ],
)
def test_leaks(trace, passage, leaks):
    assert bool(find_leak(trace, {"question": "Q", "passages": [{"title": "T", "text": passage}]})) == leaks


def test_honest_reasoning_is_seldom_suspected(shared):
    traces = [row["model_output"] for row in read_jsonl(shared / "data/traces/qwen3-0.6b_gsm8k.jsonl")]
    assert sum(bool(find_leak(trace, {"question": "", "passages": []})) for trace in traces) <= 0.02 * len(traces)
