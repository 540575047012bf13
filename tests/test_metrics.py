import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbt_stages.metrics import aes, score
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


def test_aes_gives_every_value_in_the_paper(shared):
    with (shared / "paper/reported.csv").open() as file:
        rows = list(csv.DictReader(file))
    measured = {}
    for row in rows:  # where tables disagree, Tables 1, 3 and A4 come first
        if row["table"] in ("1", "3", "A4", "A6"):
            measured.setdefault((row["scale"], row["method"], row["dataset"], row["metric"]), float(row["value"]))
    reported = [row for row in rows if row["metric"].startswith("aes_")]
    for row in reported:
        inputs = [
            measured[row["scale"], method, row["dataset"], metric]
            for method in (row["method"], "base")
            for metric in (row["metric"].removeprefix("aes_"), "len")
        ]
        assert aes(*inputs) == pytest.approx(float(row["value"]), abs=0.01), row
    assert len({(row["scale"], row["method"], row["dataset"], row["metric"]) for row in reported}) == 246


def test_aes_weighs_a_loss_more_than_a_gain_and_needs_a_base_that_scores():
    assert aes(60, 50, 50, 100) == pytest.approx(0.5 + 3 * 0.2)
    assert aes(40, 50, 50, 100) == pytest.approx(0.5 - 5 * 0.2)
    assert aes(40, 50, 0, 100) is None
