"""Runs a micro-batch through a model, and gives the log-probability of each target token."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from trl.trainer import utils as trl_utils

from mbt_stages.attention import Branches
from mbt_stages.hardware import visible_gpus
from mbt_stages.training.memory import Shape
from mbt_stages.training.packing import Group, MicroBatch, Target

_TRIAL = Group([3, 4], [Target([5, 3, 6], weight=0.0)])
_CPU_LOGITS = 256
"""Of each token at a time. TRL's tiles are made for GPUs, and would leave a CPU waiting for memory."""
_KEPT_BYTES = {"float32": 6.0, "bfloat16": 4.0, "compiled": 2.5}
"""What a layer keeps for the backward pass, for each input and output of its matrices."""


@dataclass
class Inputs:
    """A micro-batch as tensors. All but `arguments` have one entry for each target token."""

    arguments: dict[str, Any]
    sources: Tensor
    """Where the token that predicts it is."""
    targets: Tensor
    weights: Tensor
    advantages: Tensor


def _packed(batch: MicroBatch, device: torch.device) -> tuple[dict[str, Any], list[int]]:
    """One row that has each prompt once. A target's last token predicts nothing, and is left out."""
    row: list[int] = []
    sources: list[int] = []
    stretches = []
    for group in batch:
        prompt = range(len(row), len(row) + len(group.prompt))
        row += group.prompt
        for number, target in enumerate(group.targets):
            own = range(len(row), len(row) + len(target.tokens) - 1)
            row += target.tokens[:-1]
            sources += [prompt[-1], *own]
            if number == 0:
                stretches.append((range(0), range(prompt.start, own.stop)))
            elif own:
                stretches.append((prompt, own))
    pack = Branches(stretches, device)
    return {"input_ids": torch.tensor([row], device=device), "position_ids": pack.positions, "pack": pack}, sources


def _padded(batch: MicroBatch, device: torch.device) -> tuple[dict[str, Any], list[int]]:
    """One row a sequence. The padding follows it, so no causal model sees any."""
    pairs = [(group.prompt, target.tokens) for group in batch for target in group.targets]
    rows = pad_sequence([torch.tensor(prompt + target[:-1]) for prompt, target in pairs], batch_first=True)
    starts = (number * rows.shape[1] + len(prompt) - 1 for number, (prompt, _) in enumerate(pairs))
    sources = [start + place for start, (_, target) in zip(starts, pairs, strict=True) for place in range(len(target))]
    return {"input_ids": rows.to(device)}, sources


def inputs_of(batch: MicroBatch, padded: bool, device: torch.device) -> Inputs:
    arguments, sources = (_padded if padded else _packed)(batch, device)
    each = [(token, t.weight, t.advantage) for group in batch for t in group.targets for token in t.tokens]
    return Inputs(arguments, *(torch.tensor(column, device=device) for column in (sources, *zip(*each, strict=True))))


def _layers(model: Any) -> list[Any]:
    return [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def shape_of(model: Any, bfloat16: bool, compiled: bool) -> Shape:
    layers, head = _layers(model), model.get_output_embeddings().weight
    experts = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    matrices = [weight for layer in layers for weight in layer.parameters() if weight.dim() > 1]
    width = sum(sum(weight.shape[-2:]) * (experts if weight.dim() > 2 else 1) for weight in matrices) / len(layers)
    kept = _KEPT_BYTES["float32" if not bfloat16 else "compiled" if compiled else "bfloat16"] * width
    entering = 4 * head.shape[1]
    return Shape(model.num_parameters(), head.numel(), len(layers), int(kept), entering, entering // (1 + bfloat16))


@torch.no_grad()
def plain_trial(model: Any, temperature: float) -> Tensor:
    """What a model that has not been adapted makes of a few tokens."""
    logits = model(torch.tensor([_TRIAL.prompt + _TRIAL.targets[0].tokens]), use_cache=False).logits[0]
    chances: Tensor = (logits[len(_TRIAL.prompt) - 1 : -1] / temperature).log_softmax(-1)
    return chances[range(len(chances)), _TRIAL.targets[0].tokens]


class Policy:
    """Adapts a model, before it is wrapped for several processes. No pass holds the logits of all its tokens."""

    def __init__(self, model: Any, temperature: float, compiled: bool) -> None:
        self.model, self._recomputed, self._sources = model, 0, torch.empty(0)
        if not visible_gpus():
            trl_utils._CHUNKED_LOGPROB_CHUNK_SIZE = _CPU_LOGITS
        trl_utils.add_fused_lm_head(model, temperature, outputs=("log_probs", "entropy"))
        model.base_model.register_forward_hook(self._keep_sources)
        for number, layer in enumerate(_layers(model)):
            forward = torch.compile(layer.forward, dynamic=True) if compiled else layer.forward
            layer.forward = partial(self._run_layer, number, forward)

    def __call__(self, inputs: Inputs, recomputed: int = 0) -> tuple[Tensor, Tensor]:
        """Log-probabilities, and entropies."""
        self._recomputed, self._sources = recomputed, inputs.sources
        output = self.model(**inputs.arguments, shift_labels=inputs.targets[None], fused_lm_head=True)
        return output.log_probs[0], output.entropy[0].detach()

    @torch.no_grad()
    def agrees_with(self, expected: Tensor, padded: bool) -> bool:
        """TRL's output layer knows the ways in which most models scale their logits, but not all."""
        with torch.compiler.set_stance("force_eager"):
            found, _ = self(inputs_of([_TRIAL], padded, self.model.device))
        return torch.allclose(found, expected, atol=1e-3, rtol=1e-3)

    def _keep_sources(self, module: object, arguments: object, output: Any) -> None:
        output.last_hidden_state = output.last_hidden_state.flatten(0, 1).index_select(0, self._sources)[None]

    def _run_layer(self, number: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if number < self._recomputed:
            return checkpoint(forward, *arguments, use_reentrant=False, **options)
        return forward(*arguments, **options)
