import math
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from mbt_stages.engines.interface import Sampling
from mbt_stages.engines.loops import continued, is_certain, period_of
from mbt_stages.engines.sequences import Sequence, sample
from mbt_stages.engines.transformers import TransformersEngine
from mbt_stages.model import Model, Weights
from support import read_jsonl


def test_every_real_trace_that_hit_the_cap_is_found_and_no_other(shared):
    tokenizer = AutoTokenizer.from_pretrained(shared / "data/qwen3/tokenizer")
    rows = read_jsonl(shared / "data/traces/r1-distill-qwen-32b_math_missing_premise.jsonl")
    found = 0
    for tokens in tokenizer([row["model_answer"] for row in rows]).input_ids:
        loops = {end: period for end in range(64, len(tokens), 64) if (period := period_of(tokens[:end]))}
        assert bool(loops) == (len(tokens) == 32768)
        if loops:  # one leaves its first loop for another
            right = (
                end for end, period in loops.items() if continued(tokens[:end], period, 32768 - end) == tokens[end:]
            )
            assert next(right) < 28_000
            found += 1
    assert found == 7


@given(st.lists(st.integers(0, 260_000), max_size=40), st.lists(st.integers(0, 3), min_size=1, max_size=60))
def test_a_period_is_a_true_repeat(start, unit):
    tokens = start + unit * (2 + 40 // len(unit))
    period = period_of(tokens)
    assert 0 < period <= len(unit)
    assert tokens[-period:] == tokens[-2 * period : -period]


@given(
    st.lists(st.floats(-8, 8), min_size=2, max_size=30),
    st.floats(0, 6),
    st.builds(
        Sampling,
        temperature=st.sampled_from([0.0, 0.3, 0.6, 1.0, 1.5]),
        top_p=st.sampled_from([0.5, 0.95, 1.0]),
        top_k=st.sampled_from([0, 1, 20]),
    ),
)
def test_a_token_that_is_called_certain_is_the_only_one_that_sampling_gives(others, lead, sampling):
    logits = torch.tensor([max(others) + lead + 1e-3, *others], dtype=torch.float64)
    chosen = sample(logits.expand(1000, -1), torch.arange(1000, dtype=torch.float64) / 1000, sampling)
    if is_certain(logits.log_softmax(-1)[0].item(), 1, sampling):
        assert not chosen.any()
    assert not is_certain(logits.log_softmax(-1)[1].item(), 2, sampling)


def test_the_papers_sampling_is_certain_from_a_probability_of_86_percent():
    assert [is_certain(math.log(chance), 1, Sampling()) for chance in (0.85, 0.86, 1)] == [False, True, True]


@pytest.mark.parametrize("temperature", [0.02, 0.04])
def test_drafts_change_no_token_on_transformers(toy_model, monkeypatch, temperature):
    """At these temperatures the toy model falls into loops and out of them again."""
    engine = TransformersEngine(toy_model, Model(weights=Weights(name="m", size=1), dtype="float32"))
    engine._stops, passes = [], []
    engine.model.register_forward_hook(lambda *_: passes.append(1))

    def written():
        sequences = [Sequence("", [4, 5, seed % 7], 400, Random(seed)) for seed in range(8)]
        for sequence in sequences:
            list(engine.decode([sequence], Sampling(temperature=temperature, top_p=1.0)))
        return [sequence.tokens for sequence in sequences]

    drafted, fewer = written(), len(passes)
    monkeypatch.setattr("mbt_stages.engines.packed.period_of", lambda _: 0)
    assert written() == drafted
    assert fewer < 0.9 * 8 * 400
    assert any(period_of(tokens[:end]) and not period_of(tokens[: end + 1]) for tokens in drafted for end in range(400))
