"""Packed rows against plain ones on real architectures, and how an update is dealt and fitted to a GPU."""

from collections import Counter
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mbt_runner.capacity import Capacity
from mbt_stages import attention
from mbt_stages.attention import Branches, Head, use_packing
from mbt_stages.engines.interface import Sampling
from mbt_stages.engines.sequences import Sequence
from mbt_stages.engines.transformers import TransformersEngine
from mbt_stages.model import Model, Weights
from mbt_stages.training.harness import Harness
from mbt_stages.training.memory import GIB, lay_out
from mbt_stages.training.packing import Group, Target, deal, size_of
from mbt_stages.training.passes import Policy, inputs_of, shape_of
from models import save_random_model
from recording import log_probabilities
from support import Bench

SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3": ({}, ""),
    "granite": ({"logits_scaling": 4.0, "attention_multiplier": 0.1}, ""),
    "mistral": ({"sliding_window": 5}, ""),
    "gemma3_text": (SLIDING, ""),
    "mixtral": (EXPERTS, ""),
    "diffllama": ({}, ""),
    "phimoe": (EXPERTS | {"sliding_window": 30}, "its sliding window is only in its mask"),
    "gemma2": (SLIDING, "its attention has a bias, a cap, sinks or keys of their own size"),
    "gpt_oss": (SLIDING | EXPERTS, "its attention has a bias, a cap, sinks or keys of their own size"),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "it has conv layers"),
    "bloom": ({}, "its attention cannot be replaced"),
}


@pytest.fixture(params=FAMILIES)
def family(request, toy_model, tmp_path):
    options, reason = FAMILIES[request.param]
    options = {"num_attention_heads": 4, "initializer_range": 0.2, "pad_token_id": None, **options}
    return save_random_model(tmp_path, AutoTokenizer.from_pretrained(toy_model), request.param, **options), reason


def random_tokens(random, count):
    return random.choices(range(2, 7), k=count)


def test_log_probabilities_and_gradients_equal_those_of_each_sequence_alone(family):
    folder, reason = family
    model, plain = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    assert use_packing(model) == reason
    random = Random(0)
    groups = [
        Group(random_tokens(random, prompt), [Target(random_tokens(random, length), 1) for length in lengths])
        for prompt, lengths in [(11, [9, 1, 2, 14]), (1, [1, 6]), (4, [3])]
    ]
    found, _ = Policy(model, 1.0, compiled=False)(inputs_of(groups, bool(reason), "cpu"), recomputed=1)
    expected = torch.cat([log_probabilities(plain, g.prompt, t.tokens) for g in groups for t in g.targets])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    found.mean().backward()
    expected.mean().backward()
    gradients = [{name: weight.grad for name, weight in each.named_parameters()} for each in (model, plain)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_decoding_equals_whole_passes_over_each_sequence(family, monkeypatch):
    """Random models loop at once, and these prompts share their starts, so drafts and borrowed caches are in play."""
    monkeypatch.setattr("mbt_stages.engines.packed._MOST_CACHED", 120)
    folder, _ = family
    engine = TransformersEngine(folder, Model(weights=Weights(name="m", size=1), dtype="float32", context=512))
    engine._stops, start = [], random_tokens(Random(0), 12)
    prompts = [start, start, [*start[:7], 2, 2], [3]]
    sequences = [Sequence("", prompt, 30 * (number + 1), Random(0)) for number, prompt in enumerate(prompts)]
    assert len(list(engine.decode(sequences, Sampling(temperature=0.0)))) == 4
    plain = AutoModelForCausalLM.from_pretrained(folder)
    for sequence in sequences:
        logits = plain(torch.tensor([sequence.prompt + sequence.tokens])).logits[0, len(sequence.prompt) - 1 : -1]
        assert (len(sequence.tokens), sequence.tokens) == (sequence.room, logits.argmax(-1).tolist())


def test_a_model_that_ignores_the_packing_is_caught_by_the_trial(toy_model):
    model = AutoModelForCausalLM.from_pretrained(toy_model)
    model.model.layers[0].register_forward_hook(lambda _, inputs, hidden: hidden + hidden.roll(1, 1))
    assert use_packing(model) == "a trial gave other results"
    assert model.config._attn_implementation == "sdpa"


def test_a_model_that_cannot_share_prompts_trains_the_plain_way_and_says_so(toy_spec, toy_model, tmp_path):
    folder = save_random_model(tmp_path / "m", AutoTokenizer.from_pretrained(toy_model), "lfm2", **FAMILIES["lfm2"][0])
    bench = Bench(tmp_path / "store", toy_spec, f"students.toy.model={folder}", "methods=[grpo]").run()
    assert not bench.failures()
    [status] = [step for step in bench.lab.status("toy").steps if step.stage == "grpo"]
    assert status.detail == "ran padded and without shared prompts, which is slower: it has conv layers"


def test_a_model_whose_logits_the_fused_output_layer_would_miss_is_refused(toy_spec, tmp_path, monkeypatch):
    def load(harness, unchanged=Harness.load_model):
        model = unchanged(harness)
        model.lm_head.register_forward_hook(lambda _, inputs, logits: 3 * logits)
        return model

    monkeypatch.setattr(Harness, "load_model", load)
    [failure] = Bench(tmp_path / "store", toy_spec, "methods=[grpo]").run().failures()
    assert "cannot be trained: TRL's fused output layer" in failure


@pytest.mark.parametrize("window", [None, 24])
def test_flash_attention_is_given_the_same_problem_as_the_loop(window, monkeypatch):
    """On a GPU this runs the kernel. On a CPU it runs FlashAttention's documented rule on the kernel's arguments."""

    def by_the_rule(query, key, value, query_starts, key_starts, most_queries, most_keys, *, scale, window_size, **_):
        assert (most_queries, most_keys) == (query_starts.diff().max(), key_starts.diff().max())
        owners = [torch.repeat_interleave(starts.diff()) for starts in (query_starts, key_starts)]
        back = (key_starts[1:][owners[1]] - torch.arange(len(key))) - (
            query_starts[1:][owners[0]] - torch.arange(len(query))
        )[:, None]
        seen = (owners[0][:, None] == owners[1]) & (back >= -window_size[1])
        seen &= back <= (window_size[0] if window_size[0] >= 0 else len(key))
        parts = (part.transpose(0, 1) for part in (query, key, value))
        return attention.scaled_dot_product_attention(*parts, seen, scale=scale, enable_gqa=True).transpose(0, 1)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        monkeypatch.setattr(attention, "varlen_attn", by_the_rule)
    pack, results = (
        Branches([(range(0), range(90)), (range(60), range(90, 130)), (range(60), range(130, 131))], device),
        [],
    )
    for kernel in (pack.with_flash, pack.one_by_one):
        torch.manual_seed(0)
        sizes = [(131, 4, 64), (251, 2, 64), (251, 2, 64)]
        parts = [torch.randn(size, dtype=torch.bfloat16, device=device, requires_grad=True) for size in sizes]
        output = kernel(*parts, Head(0.1, window))
        results.append([output, *torch.autograd.grad(output, parts, torch.randn(output.shape, device=device))])
    torch.testing.assert_close(*results, atol=0.05, rtol=0.05)


@st.composite
def updates(draw):
    lengths = st.tuples(st.integers(1, 60), st.lists(st.integers(1, 40), min_size=1, max_size=8))
    shapes = draw(st.lists(lengths, min_size=1, max_size=12))
    return [Group([n] * p, [Target([k] * t, 1) for k, t in enumerate(ts)]) for n, (p, ts) in enumerate(shapes)]


@given(updates(), st.integers(1, 900), st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_every_sequence_is_dealt_once_and_every_process_gets_as_many_passes(groups, tokens, more, processes, padded):
    rounds = deal(groups, tokens, more * tokens, processes, padded)
    batches = [batch for each in rounds for batch in each if batch[0].targets[0].weight]
    assert {len(each) for each in rounds} == {processes}
    assert len(batches) > processes * (len(rounds) - 1)

    def sequences(found):
        return Counter((tuple(group.prompt), tuple(t.tokens)) for group in found for t in group.targets)

    assert sequences(group for batch in batches for group in batch) == sequences(groups)
    for batch in batches:
        alone = len(batch) == 1 and (batch[0].size <= more * tokens or len(batch[0].targets) == 1)
        assert size_of(batch, padded) <= tokens or alone
    if not padded and max(group.size for group in groups) <= more * tokens:
        assert sum(map(len, batches)) == len(groups)


def qwen3(shared, size, **changes):
    return AutoConfig.from_pretrained(shared / f"data/qwen3/Qwen3-{size}", **changes)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "compiled"])
def test_a_layer_keeps_a_little_less_than_the_estimate(shared, precision):
    """On a real layer of Qwen3-0.6B. The compiled one must also compute what the plain one does."""
    config = qwen3(shared, "0.6B", num_hidden_layers=1, layer_types=["full_attention"], vocab_size=64, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    expected = log_probabilities(model, [1, 2, 3] * 20, [4, 5] * 10)
    assert not use_packing(model)
    policy, kept = Policy(model, 1.0, compiled=precision == "compiled"), []
    for length in (60, 120):
        storages = {}

        def note(tensor, storages=storages):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        inputs = inputs_of([Group([1, 2, 3] * (length // 3), [Target([4, 5] * 10, 1)])], False, "cpu")
        with torch.autocast("cpu", enabled=precision != "float32"):
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                found, _ = policy(inputs)
            kept.append(sum(storages.values()))
            if length == 60:
                torch.testing.assert_close(found, expected, atol=0.03, rtol=0)
    measured = (kept[1] - kept[0]) / 60 - 8 * config.hidden_size  # the last norm is no part of the layer
    assert 0.75 < measured / shape_of(model, precision != "float32", precision == "compiled").kept <= 1


@pytest.mark.parametrize(("gpus", "gib"), [(4, 44.4), (4, 79.2), (2, 44.4)])
@pytest.mark.parametrize("size", ["0.6B", "1.7B", "4B"])
def test_by_the_estimate_the_papers_runs_fit_with_no_tuning(shared, size, gpus, gib):
    with torch.device("meta"):
        shape = shape_of(AutoModelForCausalLM.from_config(qwen3(shared, size)), bfloat16=True, compiled=True)
    assert Capacity.alike(gpus, gib).for_training(2 * shape.parameters, 128, None).gpus == gpus
    sft, grpo = lay_out(shape, gib * GIB, gpus, 32768, False), lay_out(shape, gib * GIB, gpus, 8192, True)
    assert (sft.limit >= 32768, grpo.limit >= 8192) == (True, True)
    assert grpo.rollout_share * gib * GIB > 4 * shape.parameters
    assert sft.recomputed(1910) == 0 < sft.recomputed(sft.limit)
    assert (grpo.strategy == "offload") == ((size, gpus) == ("4B", 2))
    assert sft.strategy != "offload" or (size, gpus) == ("4B", 2)
    assert min(sft.tokens, grpo.tokens) >= 8192
    if gib > 48:
        assert sft.recomputed(sft.tokens) == grpo.recomputed(grpo.tokens) == 0
