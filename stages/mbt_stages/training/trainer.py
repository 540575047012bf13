"""The trainer under SFT and GRPO. transformers distributes, steps and saves; this runs each update's passes."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import fsdp2_prepare_model
from torch import Tensor
from transformers import Trainer, TrainingArguments

from mbt_stages.attention import use_packing
from mbt_stages.errors import UserError
from mbt_stages.hardware import computes_in_bfloat16, gpu_memory
from mbt_stages.training.harness import Harness
from mbt_stages.training.memory import lay_out
from mbt_stages.training.packing import Group, deal, size_of
from mbt_stages.training.passes import Inputs, Policy, inputs_of, plain_trial, shape_of

Pass = tuple[Inputs, int]
"""A micro-batch of this process, and how many layers it checkpoints."""
Objective = Callable[[int, Inputs, Tensor], dict[str, Tensor]]
"""From a pass's number, inputs and log-probabilities to each token's `loss`, and to other values for the curves."""


class PackedTrainer(Trainer):
    """Every process knows the whole of each update, and takes its share. So the data loader only counts updates."""

    def __init__(
        self, harness: Harness, longest: int, rollouts: bool = False, temperature: float = 1.0, **arguments: Any
    ) -> None:
        self.harness, self._temperature, self.curves = harness, temperature, dict[str, float]()
        model, memory = harness.load_model(), gpu_memory()
        expected = plain_trial(model, temperature)
        self.padded_because = use_packing(model)
        self._compiled = memory is not None and not self.padded_because
        if self._compiled:
            torch._dynamo.config.suppress_errors = True  # a layer that cannot be compiled runs as it is
            torch._dynamo.config.optimize_ddp = False  # it would split each layer's graph, and gain nothing
        bfloat16 = computes_in_bfloat16(harness.attempt.model)
        layout = lay_out(shape_of(model, bfloat16, self._compiled), memory, harness.processes, longest, rollouts)
        if asked := harness.placement.micro_batch_tokens:
            layout = replace(layout, room=asked * layout.shape.activations(0), fewest=1)
        elif layout.room <= 0:
            raise UserError(
                f"The weights and optimiser state of {harness.attempt.model.weights.name} alone would fill its GPU. "
                "Give this step more `gpus`."
            )
        self.layout = replace(layout, room=layout.room / 2**harness.times_out_of_memory)
        if harness.is_main:
            print(f"Training state: {layout.strategy}. Micro-batches of up to {self.layout.tokens} tokens.", flush=True)
        self.policy = Policy(model, temperature, self._compiled)
        if not self.policy.agrees_with(expected, bool(self.padded_because)):
            raise UserError(
                f"{harness.attempt.model.weights.name} cannot be trained: TRL's fused output layer does not give its "
                "own log-probabilities. Choose another student."
            )
        super().__init__(
            model,
            TrainingArguments(
                **harness.arguments(), **self._distribution(), **arguments, use_cpu=memory is None, bf16=bfloat16
            ),
            data_collator=lambda _: {"update": torch.zeros(1)},
            train_dataset=range(arguments["max_steps"] * harness.processes),
        )

    def _distribution(self) -> dict[str, Any]:
        if self.layout.strategy == "replicate":
            return {}
        offload = self.layout.strategy == "offload"
        if offload:  # gradients in host memory need a second back end, which Accelerate starts only on these
            os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_OFFLOAD_PARAMS="true")
        return {"fsdp": True, "fsdp_config": {"version": 2, "cpu_offload": offload}}

    def frozen(self) -> Policy:
        """The starting weights, laid out and computing just as the policy does."""
        model = self.harness.load_model().requires_grad_(False)
        model.set_attn_implementation(self.model.config._attn_implementation)
        frozen = Policy(model, self._temperature, self._compiled)
        if self.is_fsdp_enabled:
            fsdp2_prepare_model(self.accelerator, model)
        else:
            model.to(self.args.device)
        return frozen

    def passes(self, groups: list[Group]) -> list[Pass]:
        layout, padded, process = self.layout, bool(self.padded_because), self.accelerator.process_index
        return [
            (inputs_of(batches[process], padded, self.args.device), layout.recomputed(size_of(batches[0], padded)))
            for batches in deal(groups, layout.tokens, layout.limit, self.harness.processes, padded)
        ]

    @torch.no_grad()
    def log_probabilities(self, policy: Policy, passes: list[Pass]) -> list[Tensor]:
        with self.accelerator.autocast():
            return [policy(inputs)[0] for inputs, _ in passes]

    def accumulate(self, passes: list[Pass], objective: Objective) -> Tensor:
        """Leaves the gradient of the weighted loss, summed over all passes of all processes."""
        accelerator, sums = self.accelerator, []
        for number, (inputs, recomputed) in enumerate(passes):
            # FSDP reduces after every pass, or it would hold whole gradients.
            is_local = number + 1 < len(passes) and not self.is_fsdp_enabled
            with accelerator.no_sync(self.policy.model) if is_local else nullcontext():
                with accelerator.autocast():
                    log_probabilities, entropies = self.policy(inputs, recomputed)
                values = objective(number, inputs, log_probabilities) | {"entropy": entropies}
                weighted = {name: (value * inputs.weights).sum() for name, value in values.items()}
                accelerator.backward(weighted["loss"] * accelerator.num_processes)  # the processes' are averaged
            sums.append(torch.stack(list(weighted.values())).detach())
            self.harness.pulse()
        totals = dict(zip(weighted, accelerator.reduce(torch.stack(sums).sum(0)), strict=True))
        loss: Tensor = totals.pop("loss")
        self.curves |= {name: total.item() for name, total in totals.items()}
        return loss

    def update(self, number: int) -> Tensor:
        raise NotImplementedError

    def training_step(self, model: Any, *_: Any) -> Tensor:
        self.policy.model = model  # as wrapped for several processes
        return self.update(self.state.global_step)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self.curves, start_time)
        self.curves = {}
