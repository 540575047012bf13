import shutil
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mbt_stages.chat import Chat
from mbt_stages.engines.interface import Completion, Request, Sampling
from mbt_stages.engines.transformers import TransformersEngine
from mbt_stages.model import Model, Weights
from mbt_stages.stages import generate
from mbt_stages.stages.sft import SftOptions
from mbt_stages.store import CHECKPOINT
from mbt_stages.training import sft
from mbt_stages.training.harness import Harness
from models import save_random_model
from recording import log_probabilities, recorded
from support import Bench, weights_of, write_jsonl

TRACE = "We read both documents.\n\nSo we conclude it is Paris."
QWEN_OPENING = "{{- '<|im_start|>assistant\\n' }}"


@pytest.fixture(params=["qwen3", "opens think", "closes think", "no think token"])
def family(request, tmp_path):
    """A random model under a real tokenizer, the end of its prompt, and what SFT should teach it to write."""
    tail = f"{TRACE}\n</think>\n\n<answer>Paris</answer><|im_end|>"
    if request.param == "no think token":
        tokenizer = AutoTokenizer.from_pretrained(request.getfixturevalue("small_model"))
        assert len(tokenizer.encode("<think>")) > 1
        return save_random_model(tmp_path / "model", tokenizer), "assistant\n", f"<think>\n{tail}"
    tokenizer = AutoTokenizer.from_pretrained(request.getfixturevalue("shared") / "data/qwen3/tokenizer")
    added, target = {
        "qwen3": ("", f"<think>\n{tail}"),
        "opens think": ("<think>\n", tail),
        "closes think": ("<think>\n\n</think>\n\n", f"{TRACE}\n\n<answer>Paris</answer><|im_end|>"),
    }[request.param]
    assert tokenizer.chat_template.count(QWEN_OPENING) == 1
    tokenizer.chat_template = tokenizer.chat_template.replace(QWEN_OPENING, f"{QWEN_OPENING}{{{{- {added!r} }}}}")
    return save_random_model(tmp_path / "model", tokenizer, "qwen3"), f"assistant\n{added}", target


class Teacher:
    def complete(self, requests, sampling):
        return (Completion(request.id, reasoning="hidden musing", final=TRACE, tokens=9) for request in requests)


def test_sft_trains_on_exactly_the_target_after_exactly_the_prompt_that_evaluation_sends(
    family, toy_spec, tmp_path, monkeypatch
):
    folder, prompt_end, target = family
    write_jsonl(
        tmp_path / "train.jsonl", [{"id": 1, "question": "Where?", "answer": "Paris", "context": [["T", ["s"]]]}]
    )
    changes = [f"students.toy.model={folder}", "prompts.student=null", "evaluate=[train]", "decoding.max_tokens=1"]
    changes += ["sft={batch_size: 1, epochs: 1}"]
    bench = Bench(tmp_path / "store", toy_spec, *changes)
    monkeypatch.setattr("mbt_stages.worker.Worker._start_engine", lambda *_: Teacher())
    settings, attempt = bench.attempt("/sft")
    trainer, _ = sft.build_trainer(settings, Harness(attempt, settings.options, 0))
    [[(prompt, trained_on)]] = trainer.batches

    engine, sent = TransformersEngine(folder, attempt.model), []
    engine.model.register_forward_pre_hook(lambda _, inputs: sent.append(inputs[0][0].tolist()))
    generate.run(*bench.attempt("base/train/answer", engine=engine))

    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert list(prompt) == sent[0]
    assert tokenizer.decode(sent[0]).endswith(
        f"Document [0] (Title: T) s\n\nQuestion: Where?<|im_end|>\n<|im_start|>{prompt_end}"
    )
    assert list(trained_on) == tokenizer.encode(target, add_special_tokens=False)


def test_the_end_of_turn_is_the_templates_and_generation_stops_at_it(shared, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(shared / "data/qwen3/tokenizer", eos_token="<|endoftext|>")
    model = Model(weights=Weights(name="m", size=1))
    folder = save_random_model(tmp_path, tokenizer, "qwen3")
    assert tokenizer.decode(Chat(folder, model).end_of_turn) == "<|im_end|>"
    engine = TransformersEngine(folder, model)
    turn_end = torch.tensor([tokenizer.convert_tokens_to_ids("<|im_end|>")])
    engine.model.lm_head.register_forward_hook(lambda _, inputs, logits: logits.index_fill(-1, turn_end, 99))
    [completion] = engine.complete([Request("1", [{"role": "user", "content": "?"}], 0)], Sampling(max_tokens=5))
    assert (completion.tokens, completion.cut_off) == (1, False)


def trained(folder, spec, *changes):
    settings, attempt = Bench(folder, spec, "sft.epochs=2", *changes).attempt("/sft")
    summary = sft.train(settings, attempt)
    return weights_of(attempt.output / CHECKPOINT), summary


def test_the_papers_settings_reach_the_trainer(toy_spec, tmp_path):
    settings, attempt = Bench(tmp_path / "store", toy_spec, "sft=null", "sft={}").attempt("/sft")
    settings = settings.model_copy(update={"options": settings.options.model_copy(update={"epochs": 700})})
    args = sft.build_trainer(settings, Harness(attempt, settings.options, 0))[0].args
    assert [len(batch) for batch in sft.batches_of(300, SftOptions(), 0)] == [128, 128, 44]
    assert (args.learning_rate, args.max_steps, args.max_grad_norm, args.weight_decay) == (1e-4, 700, 0.3, 0)
    assert (args.lr_scheduler_type, args.get_warmup_steps(700)) == ("cosine", 70)


def test_a_run_of_one_update_still_trains(toy_spec, toy_model, tmp_path):
    weights, _ = trained(tmp_path / "store", toy_spec, "sft={batch_size: 16, epochs: 1}")
    assert (weights["lm_head.weight"] - weights_of(toy_model)["lm_head.weight"]).abs().max() > 1e-3


def test_a_long_row_is_dropped_and_counted(toy_spec, tmp_path):
    _, whole = trained(tmp_path / "a", toy_spec)
    _, limited = trained(tmp_path / "b", toy_spec, "sft.max_length=20")
    assert 0 < limited.rows < whole.rows
    assert limited.dropped == {"too long": whole.rows - limited.rows}


@pytest.mark.parametrize(
    ("tokens", "processes", "sharded"), [("null", 1, False), (20, 1, False), (20, 2, False), (20, 2, True)]
)
def test_loss_and_gradient_equal_equation_5_in_any_layout(toy_spec, toy_model, tmp_path, tokens, processes, sharded):
    changes = [f"sft={{epochs: 1, batch_size: 6, max_grad_norm: 1e9, micro_batch_tokens: {tokens}}}"]
    settings, attempt = Bench(tmp_path / "store", toy_spec, *changes).attempt("/sft")
    batches = sft.build_trainer(settings, Harness(attempt, settings.options, 0))[0].batches
    assert len(batches[-1]) % 2, "an odd number of rows leaves one process short"
    record, summary = recorded(settings, attempt, processes, sharded)
    assert sum(map(len, batches)) == summary.rows
    assert any(layers for passes in record["passes"] for _, layers in passes) == (tokens == 20)
    for update, batch in enumerate(batches):
        model = AutoModelForCausalLM.from_pretrained(toy_model)
        model.load_state_dict(record["weights"][update])
        loss = -torch.cat([log_probabilities(model, list(prompt), list(target)) for prompt, target in batch]).mean()
        loss.backward()
        assert record["losses"][update] == pytest.approx(loss.item(), abs=1e-5)
        expected = {name: weight.grad for name, weight in model.named_parameters()}
        torch.testing.assert_close(record["gradients"][update], expected, atol=2e-6, rtol=1e-3)


def test_a_try_that_runs_out_of_gpu_memory_halves_the_next_ones_micro_batches(toy_spec, tmp_path, monkeypatch):
    bench = Bench(tmp_path / "store", toy_spec, "sft.micro_batch_tokens=100")
    settings, first = bench.attempt("/sft")
    monkeypatch.setattr(sft.SftTrainer, "accumulate", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        sft.train(settings, first)
    _, second = bench.attempt("/sft", "2")
    assert sft.build_trainer(settings, Harness(second, settings.options, 0))[0].layout.tokens == 50


def test_training_resumes_from_the_last_whole_checkpoint(toy_spec, tmp_path, monkeypatch, capsys):
    expected, _ = trained(tmp_path / "a", toy_spec)
    bench = Bench(tmp_path / "b", toy_spec, "sft.epochs=2", "sft.checkpoint_minutes=0")
    settings, first = bench.attempt("/sft")
    monkeypatch.setattr(first, "progress", lambda done, total: 1 / (done - 3))
    with pytest.raises(ZeroDivisionError):
        sft.train(settings, first)
    torn = shutil.copytree(first.folder / "checkpoint-2", first.folder / "checkpoint-3")
    (torn / "complete").unlink()
    (torn / "optimizer.pt").write_bytes(b"")

    _, second = bench.attempt("/sft", "2")
    sft.train(settings, second)
    assert "Resuming from checkpoint-2" in capsys.readouterr().out
    torch.testing.assert_close(weights_of(second.output / CHECKPOINT), expected, atol=1e-6, rtol=0)
