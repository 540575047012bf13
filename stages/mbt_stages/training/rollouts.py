"""Samples from the policy as it is now: on vLLM beside the trainer, or on a transformers copy."""

from random import Random
from typing import Any, Protocol

import torch
from torch.distributed.tensor import DTensor
from transformers import set_seed

from mbt_stages.engines import uses_vllm
from mbt_stages.engines.interface import Sampling
from mbt_stages.engines.sequences import Sequence
from mbt_stages.engines.transformers import TransformersEngine
from mbt_stages.hardware import visible_gpus
from mbt_stages.stages.grpo import GrpoOptions
from mbt_stages.training.trainer import PackedTrainer

_MOST_AT_ONCE = 512


class Rollouts(Protocol):
    def sample(self, prompts: list[list[int]], seeds: list[int]) -> list[list[int]]:
        """One output for each prompt. Every process must call it."""
        ...


class _OnVllm:
    def __init__(self, trainer: PackedTrainer, options: GrpoOptions, longest: int) -> None:
        from trl.generation.vllm_generation import VLLMGeneration

        # Nothing reads the sampler's text or log-probabilities.
        unread = {"detokenize": False, "logprobs": None}
        self.vllm = VLLMGeneration(
            model=trainer.model,
            accelerator=trainer.accelerator,
            processing_class=trainer.harness.chat.tokenizer,
            mode="colocate",
            **trainer.harness.attempt.model.trust,
            gpu_memory_utilization=options.rollout_memory or max(trainer.layout.rollout_share, 0.1),
            max_model_length=longest,
            max_num_seqs=min(options.batch_size * options.group_size, _MOST_AT_ONCE),
            enable_sleep_mode=visible_gpus() > 0,
            temperature=options.temperature,
            top_p=1.0,
            top_k=0,
            max_completion_length=options.max_tokens,
            generation_kwargs={"stop_token_ids": trainer.model.generation_config.eos_token_id, **unread},
        )

    def sample(self, prompts: list[list[int]], seeds: list[int]) -> list[list[int]]:
        set_seed(seeds[0] % 2**32)  # TRL passes on no seeds, so vLLM draws from torch and NumPy
        self.vllm.sync_weights()
        return [list(output) for output in self.vllm.generate(prompts, None, num_generations=1)[1]]


class _OnTransformers:
    def __init__(self, trainer: PackedTrainer, options: GrpoOptions) -> None:
        self._trainer, harness = trainer, trainer.harness
        self._engine = TransformersEngine(harness.start, harness.attempt.model, trainer.args.device)
        self._sampling = Sampling(max_tokens=options.max_tokens, temperature=options.temperature, top_p=1.0, top_k=0)

    def sample(self, prompts: list[list[int]], seeds: list[int]) -> list[list[int]]:
        with torch.no_grad():
            for name, weight in self._trainer.model.named_parameters():
                whole: Any = weight.to(self._trainer.args.device)
                self._engine.model.get_parameter(name).copy_(
                    whole.full_tensor() if isinstance(whole, DTensor) else whole
                )
        room = self._sampling.max_tokens
        sequences = [Sequence("", prompt, room, Random(seed)) for prompt, seed in zip(prompts, seeds, strict=True)]
        list(self._engine.decode(sequences, self._sampling))
        return [sequence.tokens for sequence in sequences]


def open_rollouts(trainer: PackedTrainer, options: GrpoOptions, longest: int) -> Rollouts:
    on_vllm = uses_vllm(trainer.harness.attempt.model)
    return _OnVllm(trainer, options, longest) if on_vllm else _OnTransformers(trainer, options)
