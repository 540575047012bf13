import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbt_stages.metrics import mentions_answer, score
from support import read_jsonl


@pytest.mark.parametrize("scorer", ["mbt", "hotpotqa", "musique", "2wiki"])
def test_scorers_match_the_official_ones(shared, scorer):
    cases = read_jsonl(shared / "data/scoring-cases.jsonl")
    assert len(cases) == 81
    for case in cases:
        expected = (case[scorer]["em"], case[scorer]["f1"])
        assert score(case["prediction"], case["gold"], case["aliases"], scorer) == pytest.approx(expected), case["id"]


def test_no_answer_scores_nothing_even_where_an_empty_one_would():
    assert score("", "The", scorer="musique") == (1, 1)
    assert score(None, "The", scorer="musique") == (0, 0)


@given(st.text(), st.text(), st.lists(st.text(), max_size=2))
def test_scores_are_bounded_and_aliases_only_help(prediction, answer, aliases):
    alone, best = score(prediction, answer), score(prediction, answer, aliases)
    assert 0 <= alone.em <= alone.f1 <= best.f1 <= 1


def test_the_substring_match_ignores_case_and_takes_aliases():
    assert mentions_answer("So it is PARIS, perhaps.", "Paris")
    assert mentions_answer("the big apple", "New York", ["Big Apple"])
    assert not mentions_answer("London", "Paris", [""])
