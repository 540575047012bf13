"""The conformance suite: every engine passes the same tests, on a real model."""

import json
import os
import re
import shlex
from collections import Counter
from contextlib import contextmanager
from itertools import product

import pytest
import torch
from tokenizers import AddedToken
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from mbt_runner.compiler.builder import loaded_as
from mbt_runner.spec.models import ModelSpec
from mbt_stages.chat import Chat
from mbt_stages.engines import open_endpoint, open_engine
from mbt_stages.engines.interface import PROMPT_TOO_LONG, Request, Sampling
from mbt_stages.engines.loops import continued
from mbt_stages.engines.sequences import sample
from mbt_stages.engines.transformers import TransformersEngine
from mbt_stages.model import EngineOptions, Model, Weights
from mbt_stages.rubrics import RUBRICS
from support import SPECS, Bench, small

CONTEXT = 1024
GREEDY = Sampling(temperature=0.0, max_tokens=24)
CAPITAL, STORY = "What is the capital of France?", "Write a long story about a dragon."
# The model does not reason, so its template is given more ways to start a reply.
OPENINGS = """{% if messages[-1].content.endswith('[think]') %}<think>
{% elif messages[-1].content.endswith('[echo]') %}a</think>b
a</think>b
a</think>b
a</think>b
{% elif messages[-1].content.endswith('[loop]') %}
{{- "Wait, the year may be wrong. Let me read it again. " * 8 }}Wait{% endif %}"""
LOOP = ", the year may be wrong. Let me read it again. Wait"  # 14 tokens


@pytest.fixture(scope="module")
def folder(small_model, tmp_path_factory):
    made = tmp_path_factory.mktemp("model")
    for name in ("config.json", "model.safetensors"):
        (made / name).symlink_to(small_model / name)
    # A model's own sampling defaults must not leak into what a spec asks for.
    (made / "generation_config.json").write_text('{"eos_token_id": 2, "repetition_penalty": 9.0, "max_new_tokens": 3}')
    tokenizer = AutoTokenizer.from_pretrained(small_model)
    tokenizer.chat_template += OPENINGS
    tokenizer.save_pretrained(made)
    return made


@contextmanager
def opened(request, name):
    options = EngineOptions(enforce_eager=True)
    model = Model(weights=Weights(name="small", size=1), engine=name, context=CONTEXT, engine_options=options)
    with pytest.MonkeyPatch.context() as patch:
        if name == "vllm" and (wrapper := request.getfixturevalue("in_vllm")):
            command = request.getfixturevalue("tmp_path_factory").mktemp("bin") / "vllm"
            command.write_text(f'#!/bin/sh\nexec {shlex.join(wrapper)} vllm "$@"\n')
            command.chmod(0o755)
            patch.setenv("PATH", str(command.parent), prepend=os.pathsep)
        with open_engine(request.getfixturevalue("folder"), model) as made:
            yield made


@pytest.fixture(scope="module")
def vllm(request):
    with opened(request, "vllm") as made:
        yield made


@pytest.fixture
def served(vllm, folder, monkeypatch):
    """The same `vllm serve`, as a spec names a server of someone else's."""
    monkeypatch.setenv("TEACHER_API_KEY", vllm._client.api_key)
    return {"model": str(folder), "endpoint": str(vllm._client.base_url), "api_key_env": "TEACHER_API_KEY"}


@pytest.fixture
def endpoint(served):
    with open_endpoint(loaded_as(ModelSpec(**served), Weights(name="", size=0)).endpoint) as made:
        yield made


@pytest.fixture(scope="module")
def transformers(request):
    with opened(request, "transformers") as made:
        yield made


@pytest.fixture(params=["transformers", "vllm", "endpoint"])
def engine(request):
    return request.getfixturevalue(request.param)


with_tokens = pytest.mark.parametrize("engine", ["transformers", "vllm"], indirect=True)


def user(text):
    return [{"role": "user", "content": text}]


def ask(engine, texts, sampling=GREEDY, seeds=None):
    requests = [Request(str(i), user(text), seeds[i] if seeds else 0) for i, text in enumerate(texts)]
    completions = list(engine.complete(iter(requests), sampling))
    assert sorted(completion.id for completion in completions) == sorted(request.id for request in requests)
    return sorted(completions, key=lambda completion: int(completion.id))


def test_text_finish_reasons_and_token_counts(engine, folder):
    short, long = ask(engine, [CAPITAL, STORY])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert (short.reasoning, short.final, short.cut_off) == ("", "The capital of France is Paris.", False)
    assert short.tokens == len(tokenizer.encode(short.final)) + 1
    assert short.prompt_tokens == len(
        tokenizer.apply_chat_template(user(CAPITAL), add_generation_prompt=True).input_ids
    )
    assert (long.cut_off, long.tokens, long.error) == (True, 24, None)


def test_a_seed_decides_the_sample(engine):
    sampling = Sampling(temperature=1.0, top_p=1.0, top_k=0, max_tokens=12)
    first, again, other = (ask(engine, [STORY], sampling, [seed])[0].final for seed in (2**59, 2**59, 2**59 + 1))
    assert first == again != other


def test_top_k_and_top_p_narrow_the_choice(engine):
    [greedy] = ask(engine, [CAPITAL])
    for narrow in (Sampling(temperature=2.0, top_k=1, top_p=1.0), Sampling(temperature=2.0, top_k=0, top_p=1e-6)):
        assert ask(engine, [CAPITAL], narrow)[0].final == greedy.final


@pytest.mark.parametrize(
    ("engine", "rubric"), [*product(["transformers", "vllm"], RUBRICS), ("endpoint", "rrp")], indirect=["engine"]
)
def test_constrained_output_fits_each_requests_own_form(engine, rubric):
    outputs = [{"reasoning": "It is so.\n\n" * count, "final": "<answer>x</answer>"} for count in (1, 3)]
    forms = [RUBRICS[rubric].ask(output).form for output in outputs]
    requests = [Request(str(i), user("Hello [think]"), i, form.schema) for i, form in enumerate(forms)]
    completions = list(engine.complete(requests, Sampling(temperature=1.0, max_tokens=80)))
    assert [completion.cut_off for completion in completions] == [False, False]
    for completion in completions:
        assert forms[int(completion.id)].parse(completion.final)


def test_reasoning_is_kept_apart_from_the_final_message(engine):
    [closed] = ask(engine, ["Repeat. [echo]"], Sampling(temperature=0.0, max_tokens=5))
    assert (closed.reasoning, closed.final) == ("a", "b")


@with_tokens
def test_reasoning_that_the_template_opened_is_no_final_message(engine):
    [unclosed] = ask(engine, [f"{STORY} [think]"], Sampling(temperature=0.0, max_tokens=5))
    assert (bool(unclosed.reasoning), unclosed.final) == (True, "")


def test_the_hosted_teacher_example_runs_against_vllm_serve(served, toy_spec, tmp_path):
    (tmp_path / "ask.jinja").write_text(f"{CAPITAL}{{{{ question[:0] }}}}")
    (tmp_path / "again.jinja").write_text(f"{CAPITAL}{{{{ draft[:0] }}}}")
    own = [f"{role}={json.dumps(served | {'max_tokens': 24})}" for role in ("teacher", "judge")]
    own += [f"prompts.{name}={tmp_path}/ask.jinja" for name in ("synthesize", "solve")]
    own += [f"prompts.rewrite={tmp_path}/again.jinja", "teacher.temperature=0", "datasets.train.limit=4"]
    changes = small(toy_spec, "0.6b", teacher=False)
    bench = Bench(tmp_path / "store", SPECS / "examples/hosted-teacher.yaml", *changes, *own).run()
    assert {row["reasoning"] for row in bench.rows("mbt-r/select")} == {"The capital of France is Paris."}
    [result] = bench.report().results
    steps = [step for step in bench.experiment.steps.values() if step.endpoint]
    written = [row for step in steps if step.stage == "generate" for row in bench.store.rows(step.key)]
    [(prompt, output)] = re.findall(r"used ([\d,]+) prompt and ([\d,]+) output tokens", str(result.notes))
    assert int(prompt.replace(",", "")) > sum(row["prompt_tokens"] for row in written) > 0
    assert int(output.replace(",", "")) > sum(row["tokens"] for row in written) > 0
    assert ([row.values["test"]["llm"].n for row in result.rows], {step.gpus for step in steps}) == ([12] * 3, {0})


@pytest.mark.parametrize("max_tokens", [CONTEXT - 10, 32768])
def test_an_output_stops_where_the_context_ends(engine, max_tokens):
    [completion] = ask(engine, ["word " * (CONTEXT - 162) + "[loop]"], Sampling(temperature=0.0, max_tokens=max_tokens))
    assert (completion.cut_off, completion.prompt_tokens + completion.tokens) == (True, CONTEXT)


def test_a_prompt_that_is_too_long_fails_alone(engine):
    fine, long, huge = ask(engine, [CAPITAL, "word " * CONTEXT, "word " * 100 * CONTEXT])
    assert (fine.error, long.error, huge.error) == (None, PROMPT_TOO_LONG, PROMPT_TOO_LONG)


def test_more_requests_than_fit_one_batch(engine):
    assert {completion.tokens for completion in ask(engine, [STORY] * 40, Sampling(max_tokens=1))} == {1}


@with_tokens
def test_a_loop_is_written_to_the_cap_in_few_passes(engine, monkeypatch):
    skipped = []

    def counted(tokens, period, count):
        skipped.append(len(draft := continued(tokens, period, count)))
        return draft

    for module in ("packed", "vllm_loops"):
        monkeypatch.setattr(f"mbt_stages.engines.{module}.continued", counted)
    loop, other = ask(engine, ["Think. [loop]", CAPITAL], Sampling(max_tokens=700))
    assert (loop.cut_off, loop.tokens, other.cut_off) == (True, 700, False)
    assert loop.final == LOOP * 50
    assert 500 < sum(skipped) < 700


@with_tokens
def test_a_wrong_guess_at_a_loop_changes_nothing(engine, monkeypatch):
    sampling = Sampling(temperature=0.0, max_tokens=280)
    for module in ("packed", "vllm_loops"):
        monkeypatch.setattr(
            f"mbt_stages.engines.{module}.continued",
            lambda *given: [*continued(*given)[:20], 7, 7][: given[2]] if given[1] else [],
        )
    [loop] = ask(engine, ["Think. [loop]"], sampling)
    assert loop.final == LOOP * 20


def test_the_batched_loop_equals_transformers_generate_one_at_a_time(small_model):
    engine = TransformersEngine(small_model, Model(weights=Weights(name="small", size=1), dtype="float32"))
    model = AutoModelForCausalLM.from_pretrained(small_model, dtype=torch.float32)
    tokenizer, texts = AutoTokenizer.from_pretrained(small_model), [CAPITAL, "word " * 30 + STORY, "Count to ten."]
    for text, completion in zip(texts, ask(engine, texts), strict=True):
        prompt = tokenizer.apply_chat_template(user(text), add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt.input_ids.shape[1] :]
        assert completion.final == tokenizer.decode(tokens, skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    ("output", "parts"),
    [
        (
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>",
            ("hm", "Yes"),
        ),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", ("", "{}")),
        ("<|channel|>analysis<|message|>hm and", ("hm and", "")),
        ("<|channel>thought\nhm<channel|>Yes<|im_end|>", ("hm", "Yes")),
        ("<think>hm</think><answer>Yes</answer><|im_end|>", ("hm", "<answer>Yes</answer>")),
    ],
)
def test_reasoning_marked_by_special_tokens_stays_out_of_the_final_message(small_model, output, parts):
    chat = Chat(small_model, Model(weights=Weights(name="small", size=1)))
    chat.tokenizer.add_tokens([AddedToken(tag, special=True) for tag in re.findall(r"<[^<>]+>", output)])
    assert chat.split(chat.encode(output), opened=False) == parts


def test_the_sampler_draws_from_the_stated_distribution():
    logits = expected = torch.randn(1, 50, generator=torch.Generator().manual_seed(0))
    for warp in (TemperatureLogitsWarper(0.6), TopKLogitsWarper(20), TopPLogitsWarper(0.95)):
        expected = warp(None, expected)
    counts = Counter(sample(logits.expand(10_000, -1), torch.arange(10_000) / 10_000, Sampling()).tolist())
    assert [counts[token] / 10_000 for token in range(50)] == pytest.approx(expected.softmax(-1)[0].tolist(), abs=2e-4)
