import copy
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
from transformers import AutoModelForCausalLM, TrainerCallback

import mbt_stages
from mbt_stages.answers import extract_answer
from mbt_stages.metrics import score
from mbt_stages.stages.grpo import GrpoOptions
from mbt_stages.store import CHECKPOINT
from mbt_stages.training import grpo
from mbt_stages.training.harness import Harness
from mbt_stages.training.launch import launch
from support import SPECS, Bench, weights_of


def bench_for(folder, spec, *changes):
    return Bench(folder, spec, "methods=[base, grpo]", *changes)


def log_probabilities(model, prompt, output):
    logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(output)), output]


def equation_9(policy, old, reference, groups, beta):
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
            objectives.append(surrogate.mean() - beta * k3.mean())
            clipped += int((surrogate < ratio * advantage).sum())
    return -torch.stack(objectives).mean(), clipped


def test_loss_and_gradient_equal_equations_8_and_9(toy_spec, toy_model, tmp_path, monkeypatch):
    """Two batches of two updates each, so the policy, the old policy and the reference all come to differ."""
    changes = ["grpo.learning_rate=0.02", "grpo.kl_coefficient=0.3", "grpo.max_grad_norm=1e9", "grpo.group_size=24"]
    changes += ["methods=[mbt-s]", "sft.epochs=4", "grpo.max_tokens=24"]  # after a little SFT, rewards vary
    settings, attempt = bench_for(tmp_path / "store", toy_spec, *changes).attempt("/grpo")
    harness = Harness(attempt, settings.options, 0)
    trainer, _ = grpo.build_trainer(settings, harness)
    batches, updates = [], []
    sample = trainer._generate_single_turn

    def record_rollouts(prompts, *rest):
        outputs, extra = sample(prompts, *rest)
        batches.append((prompts, outputs))
        return outputs, extra

    class RecordUpdates(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            updates.append(
                (copy.deepcopy(model.state_dict()), {n: p.grad.clone() for n, p in model.named_parameters()})
            )

    monkeypatch.setattr(trainer, "_generate_single_turn", record_rollouts)
    trainer.add_callback(RecordUpdates())
    harness.train(trainer)
    assert (len(batches), len(updates)) == (2, 4)

    def model_at(update):
        model = AutoModelForCausalLM.from_pretrained(toy_model)
        model.load_state_dict(updates[update][0])
        return model

    clipped = 0
    for update, (_, gradients) in enumerate(updates):
        prompts, outputs = batches[update // 2]
        groups = []
        for start in (48 * (update % 2), 48 * (update % 2) + 24):
            group = outputs[start : start + 24]
            rewards = [
                score(extract_answer(harness.chat.tokenizer.decode(output, skip_special_tokens=True)), "yes").f1
                for output in group
            ]
            groups.append((prompts[start], group, rewards))
        policy = model_at(update)
        loss, count = equation_9(policy, model_at(update // 2 * 2), model_at(0), groups, beta=0.3)
        loss.backward()
        clipped += count
        assert trainer.state.log_history[update]["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert max(gradient.abs().max() for gradient in gradients.values()) > 1e-3
        torch.testing.assert_close(gradients, {n: p.grad for n, p in policy.named_parameters()}, atol=2e-5, rtol=1e-3)
    assert clipped, "the test never reached the clip"
    asked = {tuple(harness.chat.prompt(settings.conversation.messages(row))) for row in attempt.rows("questions")}
    assert {tuple(prompt) for prompts, _ in batches for prompt in prompts} <= asked


def test_equal_rewards_have_no_advantage():
    assert not grpo.group_advantages(torch.full((3, 7), 2 / 3)).any()


def test_the_papers_settings_reach_the_trainer(toy_spec, tmp_path):
    bench = bench_for(tmp_path / "store", toy_spec, "grpo=null", "grpo={max_tokens: 64}")
    settings, attempt = bench.attempt("/grpo")
    trainer, _ = grpo.build_trainer(settings, Harness(attempt, settings.options, 0))
    args = trainer.args
    assert (args.generation_batch_size, args.num_generations, args.max_steps) == (512 * 8, 8, 60 * 2)
    assert args.per_device_train_batch_size * args.gradient_accumulation_steps == 256 * 8
    assert (args.learning_rate, args.weight_decay, args.beta, args.max_grad_norm) == (1e-6, 0.1, 1e-3, 1)
    assert (args.temperature, args.top_p, args.top_k, args.lr_scheduler_type) == (1, 1, 0, "constant")
    assert trainer.model.dtype == torch.float32


def test_grpo_raises_the_reward_and_the_score_on_unseen_questions(toy_spec, tmp_path):
    changes = ["grpo={steps: 30, learning_rate: 3e-3, update_size: 4, group_size: 16, micro_batch_size: 64}"]
    bench = bench_for(tmp_path / "store", toy_spec, *changes).run()
    curve = (bench.store.step(bench.step("/grpo").key) / "metrics.jsonl").read_text().splitlines()
    rewards = [values["reward"] for line in curve if "reward" in (values := json.loads(line)["values"])]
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


def test_two_processes_learn_too(toy_spec, tmp_path):
    changes = ["grpo={steps: 30, learning_rate: 3e-3, update_size: 4, group_size: 16, micro_batch_size: 32}"]
    settings, attempt = bench_for(tmp_path / "store", toy_spec, *changes).attempt("/grpo")
    assert launch(grpo.train, settings, attempt, processes=2).metrics["reward"] > 0.7


@given(st.integers(1, 40), st.sampled_from([1, 2, 4]), st.integers(1, 3), st.integers(1, 4), st.integers(0, 9))
def test_an_update_holds_the_same_questions_with_any_number_of_processes(questions, processes, updates, steps, seed):
    options = GrpoOptions(steps=steps, batch_size=4 * updates, update_size=4)
    alone, dealt = (grpo.prompt_order(questions, options, seed, count) for count in (1, processes))
    share = 4 // processes
    for step in range(steps):
        for update in range(updates):
            starts = [(step * processes + process) * share * updates + update * share for process in range(processes)]
            got = [index for start in starts for index in dealt[start : start + share]]
            assert sorted(got) == sorted(alone[(step * updates + update) * 4 :][:4])
    uses = Counter(alone)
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
