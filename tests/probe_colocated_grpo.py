"""Runs a GRPO step where vLLM is installed. For each batch, it notes how far the sampler's log-probabilities are from
those of the policy being trained and from those of the starting weights."""

import json
import sys
from pathlib import Path

import torch

from mbt_stages.attempt import Attempt
from mbt_stages.stages.grpo import Grpo
from mbt_stages.store import Store
from mbt_stages.training.grpo import build_trainer
from mbt_stages.training.harness import Harness
from mbt_stages.training.packing import Group, Target
from mbt_stages.work import Step


def main(folder):
    store, step = Store(folder / "store"), Step.model_validate_json((folder / "step.json").read_text())
    settings = Grpo.model_validate(step.settings)
    harness = Harness(Attempt(store, "test", step, store.attempts(step.key) / "1", None), settings.options, 0)
    trainer, summary = build_trainer(settings, harness)
    vllm = trainer.rollouts.vllm
    vllm.generation_kwargs["logprobs"] = 0
    sample, gaps = vllm.generate, []

    def gap(policy, prompts, outputs, sampled):
        differences = []
        for prompt, output, theirs in zip(prompts, outputs, sampled, strict=True):
            [ours] = trainer.log_probabilities(policy, trainer.passes([Group(prompt, [Target(list(output), 1)])]))
            differences.append((ours.cpu() - torch.tensor(theirs)[:, 0]).abs())
        return torch.cat(differences).mean().item()

    def watched(*arguments, **options):
        result = sample(*arguments, **options)
        gaps.append({"policy": gap(trainer.policy, *result[:3]), "start": gap(trainer.reference, *result[:3])})
        return result

    vllm.generate = watched
    harness.train(trainer, summary)
    (folder / "gaps.json").write_text(json.dumps(gaps))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
