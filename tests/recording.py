"""Trains as the stages do, in one process or under torchrun, and saves what each update saw and computed."""

import os

import pytest
import torch
from accelerate.utils import gather_object
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from in_pods.sharding import shard_on_the_cpu
from mbt_stages.training import grpo, sft
from mbt_stages.training.harness import Harness
from mbt_stages.training.launch import launch
from support import ROOT

RECORD = "record.pt"


def _whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def _train(settings, attempt):
    record = {"weights": [], "gradients": [], "rollouts": [], "passes": []}
    harness = Harness(attempt, settings.options, settings.seed)
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("TEST_SHARDED"):
            shard_on_the_cpu(patch.setattr)
        made, summary = (grpo if attempt.step.stage == "grpo" else sft).build_trainer(settings, harness)

        class Record(TrainerCallback):
            def on_pre_optimizer_step(self, *_, model, **__):
                record["weights"].append({name: _whole(p) for name, p in model.named_parameters()})
                record["gradients"].append({name: _whole(p.grad) for name, p in model.named_parameters()})

        def sample(prompts, seeds):
            outputs = type(made.rollouts).sample(made.rollouts, prompts, seeds)
            record["rollouts"].append(gather_object(list(zip(prompts, outputs, strict=True))))
            return outputs

        def passes(groups):
            found = type(made).passes(made, groups)
            record["passes"].append([(inputs.arguments["input_ids"].numel(), layers) for inputs, layers in found])
            return found

        made.add_callback(Record())
        made.passes = passes
        if hasattr(made, "rollouts"):
            made.rollouts.sample = sample
        summary = harness.train(made, summary)
    if harness.is_main:
        record["losses"] = [logs["loss"] for logs in made.state.log_history if "loss" in logs]
        record["sharded"] = all(isinstance(p, DTensor) for p in made.model.parameters())
        torch.save(record, attempt.folder / RECORD)
    return summary


def recorded(settings, attempt, processes=1, sharded=False):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        patch.setenv("TEST_SHARDED", "1" if sharded else "")
        summary = launch(_train, settings, attempt, processes)
    record = torch.load(attempt.folder / RECORD)
    assert record["sharded"] == sharded
    return record, summary


def log_probabilities(model, prompt, output):
    """The plain computation: one whole sequence, and all its logits."""
    logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(output)), output]
