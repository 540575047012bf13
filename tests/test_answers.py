import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbt_stages.answers import extract_answer, split_reasoning
from support import read_jsonl


def answer_of(output, opened=False):
    return extract_answer(split_reasoning(output, opened)[1])


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        ("<think>a</think><answer> Paris </answer>", "Paris"),
        ("<answer>Paris</answer>", "Paris"),
        ("musing</think>\n<answer>Paris</answer>", "Paris"),
        ("<answer>Rome</answer> no, <answer>Paris</answer>", "Paris"),
        ("<answer>Paris</answer> or <answer>Ro", "Paris"),
        ("use <answer> tags: <answer>Paris</answer></answer>", "Paris"),
        ("<answer>New\nYork</answer>", "New\nYork"),
        ("<think><answer>Rome</answer></think>Paris", None),
        ("<answer>Rome</answer></think>Paris", None),
        ("<think>so <answer>Paris</answer>", None),
        ("<think>a</think><answer>Paris</answer><think>wait", None),
        ("<answer> </answer>", None),
        ("Paris</answer>", None),
        ("", None),
    ],
)
def test_the_answer_is_the_last_complete_one_after_the_reasoning(output, answer):
    assert answer_of(output) == answer


def test_reasoning_that_the_template_opened_must_be_closed():
    assert answer_of("so <answer>Paris</answer>", opened=True) is None
    assert split_reasoning("so\n</think>\n\nParis", opened=True) == ("so", "Paris")


pieces = st.lists(st.sampled_from(["<think>", "</think>", "<answer>", "</answer>", "x", " ", "\n"])).map("".join)


@given(pieces, st.booleans())
def test_whatever_came_before_a_closed_block_and_an_answer_decide(before, opened):
    assert answer_of(before + "<think>r</think><answer>y</answer>", opened) == "y"
    assert answer_of(before + "<think><answer>y</answer>", opened) is None


@given(pieces)
def test_an_answer_holds_no_answer_tags_and_is_never_blank(output):
    answer = answer_of(output)
    assert answer is None or (answer.strip() and "answer>" not in answer)


@pytest.mark.parametrize(
    ("file", "column", "opened", "rows", "cut_off"),
    [
        ("qwen3-0.6b_gsm8k", "model_output", False, 250, 75),
        ("deepseek-r1_gsm8k", "deepseek-reasoner (question)", True, 100, 1),
        ("deepseek-r1_svamp_missing_premise", "deepseek-reasoner (insufficient_question)", True, 50, 0),
        ("r1-distill-qwen-32b_math_missing_premise", "model_answer", True, 52, 5),
    ],
)
def test_real_outputs_that_loop_or_are_cut_off(shared, file, column, opened, rows, cut_off):
    outputs = [row[column] for row in read_jsonl(shared / f"data/traces/{file}.jsonl")]
    # These are on maths and have no answer tags. One is added where each output ends, inside the reasoning or not.
    answers = [answer_of(output + "<answer>42</answer>", opened) for output in outputs]
    assert (answers.count(None), answers.count("42")) == (cut_off, rows - cut_off)
    for output in outputs:
        reasoning, final = split_reasoning(output, opened)
        assert "".join((reasoning + final).split()) == "".join(
            output.replace("<think>", "").replace("</think>", "").split()
        )
        assert reasoning
