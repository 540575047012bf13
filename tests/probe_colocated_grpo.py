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
from mbt_stages.work import Step


def main(folder):
    store, step = Store(folder / "store"), Step.model_validate_json((folder / "step.json").read_text())
    settings = Grpo.model_validate(step.settings)
    harness = Harness(Attempt(store, "test", step, store.attempts(step.key) / "1", None), settings.options, 0)
    trainer, _ = build_trainer(settings, harness)
    sample, gaps = trainer.vllm_generation.generate, []

    @torch.no_grad()
    def gap(model, prompts, outputs, sampled):
        differences = []
        for prompt, output, theirs in zip(prompts, outputs, sampled, strict=True):
            logits = model(torch.tensor([[*prompt, *output]], device=model.device)).logits[0, len(prompt) - 1 : -1]
            ours = logits.float().log_softmax(-1)[range(len(output)), list(output)]
            differences.append((ours.cpu() - torch.tensor(theirs)[:, 0]).abs())
        return torch.cat(differences).mean().item()

    def watched(**arguments):
        result = sample(**arguments)
        gaps.append({"policy": gap(trainer.model, *result[:3]), "start": gap(trainer.ref_model, *result[:3])})
        return result

    trainer.vllm_generation.generate = watched
    harness.train(trainer)
    (folder / "gaps.json").write_text(json.dumps(gaps))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
