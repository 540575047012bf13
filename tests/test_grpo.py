import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean, pstdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import mbt_stages
from mbt_stages.answers import extract_answer
from mbt_stages.chat import Chat
from mbt_stages.engines.interface import Sampling
from mbt_stages.metrics import score
from mbt_stages.stages.grpo import GrpoOptions
from mbt_stages.store import CHECKPOINT
from mbt_stages.training import grpo
from mbt_stages.training.harness import Harness
from mbt_stages.training.objective import group_advantages
from recording import log_probabilities, recorded
from support import SPECS, Bench, weights_of, write_toy_spec


def bench_for(folder, spec, *changes):
    return Bench(folder, spec, "methods=[base, grpo]", *changes)


def equation_9(policy, old, reference, groups, beta, mean_length=None):
    """The loss, one sequence at a time, and how many tokens were clipped."""
    objectives, clipped = [], 0
    for prompt, outputs, rewards in groups:
        for output, reward in zip(outputs, rewards, strict=True):
            advantage = (reward - fmean(rewards)) / (pstdev(rewards) + 1e-6)  # Eq. 8
            now = log_probabilities(policy, prompt, output)
            with torch.no_grad():
                then, start = log_probabilities(old, prompt, output), log_probabilities(reference, prompt, output)
            ratio = (now - then).exp()
            surrogate = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            k3 = (start - now).exp() - (start - now) - 1
            objectives.append((surrogate - beta * k3).sum() / (mean_length or len(output)))
            clipped += int((surrogate < ratio * advantage).sum())
    return -torch.stack(objectives).mean(), clipped


@pytest.fixture(scope="module")
def warmed_up(toy_model, tmp_path_factory):
    """The toy model after a little SFT, so that rewards vary."""
    folder = tmp_path_factory.mktemp("warm")
    bench = Bench(folder / "store", write_toy_spec(folder, toy_model), "methods=[mbt-s-sft]", "sft.epochs=4")
    return bench.run(bench.step("/sft").key).store.step(bench.step("/sft").key) / CHECKPOINT


@pytest.mark.parametrize(
    ("tokens", "processes", "sharded", "average"),
    [
        (None, 1, False, "sequence"),
        (30, 1, False, "sequence"),
        (None, 1, False, "token"),
        (60, 2, False, "sequence"),
        (60, 2, True, "sequence"),
    ],
    ids=["whole", "split and checkpointed", "token mean", "two processes", "FSDP"],
)
def test_loss_and_gradient_equal_equations_8_and_9(toy_spec, warmed_up, tmp_path, tokens, processes, sharded, average):
    """Two batches of two updates each, so the policy, the old policy and the reference all come to differ."""
    changes = ["grpo={learning_rate: 0.02, kl_coefficient: 0.3, max_grad_norm: 1e9, group_size: 24, max_tokens: 24}"]
    changes += [
        f"grpo={{micro_batch_tokens: {json.dumps(tokens)}, average: {average}}}",
        f"students.toy.model={warmed_up}",
    ]
    settings, attempt = bench_for(tmp_path / "store", toy_spec, *changes).attempt("/grpo")
    record, _ = recorded(settings, attempt, processes, sharded)
    assert (len(record["rollouts"]), len(record["gradients"])) == (2, 4)
    chat = Chat(warmed_up, attempt.model)

    def model_at(update):
        model = AutoModelForCausalLM.from_pretrained(warmed_up)
        model.load_state_dict(record["weights"][update])
        return model

    clipped = 0
    for update, gradients in enumerate(record["gradients"]):
        prompts, outputs = zip(*record["rollouts"][update // 2], strict=True)
        groups = []
        for start in (48 * (update % 2), 48 * (update % 2) + 24):
            group = outputs[start : start + 24]
            texts = chat.tokenizer.decode(list(group), skip_special_tokens=True)
            groups.append((prompts[start], group, [score(extract_answer(text), "yes").f1 for text in texts]))
        policy, length = model_at(update), fmean(map(len, outputs)) if average == "token" else None
        loss, count = equation_9(policy, model_at(update // 2 * 2), model_at(0), groups, 0.3, length)
        loss.backward()
        clipped += count
        assert record["losses"][update] == pytest.approx(loss.item(), abs=1e-5)
        assert max(gradient.abs().max() for gradient in gradients.values()) > 1e-3
        torch.testing.assert_close(gradients, {n: p.grad for n, p in policy.named_parameters()}, atol=2e-5, rtol=1e-3)

        sizes, checkpointed = zip(*record["passes"][update], strict=True)
        if tokens:
            assert len(sizes) > 1
            assert any(checkpointed)
        else:  # each prompt once
            assert sizes == (sum(len(prompt) + sum(len(o) - 1 for o in group) for prompt, group, _ in groups),)
            assert checkpointed == (0,)
    assert clipped, "the test never reached the clip"
    asked = {tuple(chat.prompt(settings.conversation.messages(row))) for row in attempt.rows("questions")}
    assert {tuple(prompt) for batch in record["rollouts"] for prompt, _ in batch} <= asked


def test_equal_rewards_have_no_advantage():
    assert not group_advantages(torch.full((3, 7), 2 / 3)).any()


def test_the_papers_settings_reach_the_trainer(toy_spec, tmp_path):
    bench = bench_for(tmp_path / "store", toy_spec, "grpo=null", "grpo={max_tokens: 2}")
    settings, attempt = bench.attempt("/grpo")
    trainer, _ = grpo.build_trainer(settings, Harness(attempt, settings.options, 0))
    args, asked, dealt = trainer.args, [], []
    assert (args.learning_rate, args.weight_decay, args.max_grad_norm, args.max_steps) == (1e-6, 0.1, 1, 60 * 2)
    assert (args.lr_scheduler_type, trainer.model.dtype) == ("constant", torch.float32)
    trainer.rollouts._engine.decode = lambda sequences, sampling: asked.append(sampling) or map(finish, sequences)
    trainer.passes = lambda groups: dealt.append([len(group.targets) for group in groups]) or []
    trainer._prepare(0)
    assert asked == [Sampling(max_tokens=2, temperature=1.0, top_p=1.0, top_k=0)]
    assert dealt == [[8] * 256] * 2


def finish(sequence):
    sequence.tokens.append(1)


def test_grpo_raises_the_reward_and_the_score_on_unseen_questions(toy_spec, tmp_path):
    changes = ["grpo={steps: 50, learning_rate: 3e-3, update_size: 4, group_size: 16}"]
    bench = bench_for(tmp_path / "store", toy_spec, *changes).run()
    curve = (bench.store.step(bench.step("/grpo").key) / "metrics.jsonl").read_text().splitlines()
    batches = [values for line in curve if "reward" in (values := json.loads(line)["values"])]
    rewards = [values["reward"] for values in batches]
    for values in batches:
        assert sum(values[f"time_share/{part}"] for part in ("rollout", "reference", "update")) == pytest.approx(1)
    assert {values["equal_reward_groups"] for values in batches} > {0, 0.25}
    assert fmean(rewards[:3]) < 0.2
    assert fmean(rewards[-3:]) > 0.7
    base, tuned = (fmean(row["f1"] for row in bench.rows(f"{name}/test/score")) for name in ("base", "grpo"))
    assert base < 0.3 < 0.7 < tuned


def test_a_resumed_run_ends_as_an_unbroken_one(toy_spec, toy_model, tmp_path, monkeypatch, capsys):
    changes = ["grpo={steps: 6, learning_rate: 1e-2, checkpoint_minutes: 0}"]
    settings, unbroken = bench_for(tmp_path / "a", toy_spec, *changes).attempt("/grpo")
    grpo.train(settings, unbroken)
    bench = bench_for(tmp_path / "b", toy_spec, *changes)
    _, first = bench.attempt("/grpo")
    monkeypatch.setattr(first, "progress", lambda done, total: 1 / (done - 6))
    with pytest.raises(ZeroDivisionError):
        grpo.train(settings, first)
    _, second = bench.attempt("/grpo", "2")
    grpo.train(settings, second)

    assert "Resuming from checkpoint-4" in capsys.readouterr().out
    expected = weights_of(unbroken.output / CHECKPOINT)
    assert (expected["lm_head.weight"] - weights_of(toy_model)["lm_head.weight"]).abs().max() > 0.01
    torch.testing.assert_close(weights_of(second.output / CHECKPOINT), expected, atol=1e-6, rtol=0)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 4), st.integers(0, 9))
def test_questions_are_used_evenly(questions, batch_size, steps, seed):
    uses = Counter(grpo.prompt_order(questions, GrpoOptions(steps=steps, batch_size=batch_size), seed))
    assert uses.total() == steps * batch_size
    assert max(uses.values()) - min(uses[index] for index in range(questions)) <= 1


def test_new_weights_reach_the_colocated_vllm(in_vllm, small_model, tmp_path):
    changes = ["methods=[grpo]", f"students.135m={{model: {small_model}, engine: vllm}}", "metrics=[em]"]
    # The untuned model earns no reward, so what moves its weights here is a heavy weight decay.
    changes += ["grpo={steps: 2, batch_size: 1, group_size: 2, max_tokens: 12, learning_rate: 0.1, weight_decay: 1.5}"]
    bench = Bench(tmp_path / "store", SPECS / "demo.yaml", *changes)
    _, attempt = bench.attempt("/grpo")
    (tmp_path / "step.json").write_text(attempt.step.model_dump_json())
    (tmp_path / "path").mkdir()
    (tmp_path / "path/mbt_stages").symlink_to(Path(mbt_stages.__file__).parent)
    python = [*in_vllm, "python"] if in_vllm else [sys.executable]
    probe = Path(__file__).with_name("probe_colocated_grpo.py")
    subprocess.run([*python, probe, tmp_path], env={**os.environ, "PYTHONPATH": str(tmp_path / "path")}, check=True)

    first, second = json.loads((tmp_path / "gaps.json").read_text())
    assert first["policy"] < 0.15
    assert second["policy"] < 0.15
    assert second["start"] > 5 * second["policy"]
    assert (attempt.output / CHECKPOINT / "model.safetensors").exists()
