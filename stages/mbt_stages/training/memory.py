"""Fits training to a GPU's memory: where its state lives, and how many tokens a pass takes. Pure.

These are estimates. None changes what an update computes.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

GIB = 2**30
Strategy = Literal["replicate", "shard", "offload"]
_USABLE, _RESERVED = 0.9, 3 * GIB  # the rest goes to fragmentation, CUDA and NCCL
_CPU_ROOM = 8 * GIB
_MOST_TOKENS = 32768
_FEWEST_TOKENS = {"replicate": 1, "shard": 8192, "offload": _MOST_TOKENS}
"""Each pass moves the weights and gradients between GPUs, or to the host. Over PCIe that outlasts a short pass."""
_LAYERS_IN_FLIGHT = 2  # one that is being recomputed, and its gradients


@dataclass(frozen=True)
class Shape:
    parameters: int
    embedding: int
    """Parameters of the output layer."""
    layers: int
    kept: int
    """Bytes that one layer keeps of one token for the backward pass."""
    entering: int
    """Bytes of a token between layers."""
    entering_sharded: int
    """The same under FSDP, where bfloat16 is not left to autocast."""

    def activations(self, recomputed: int) -> int:
        """Bytes for each token of a pass, when this many layers keep only their input."""
        return (self.layers - recomputed + _LAYERS_IN_FLIGHT) * self.kept + recomputed * self.entering


@dataclass(frozen=True)
class Layout:
    shape: Shape
    strategy: Strategy
    room: float
    """Bytes for activations."""
    rollout_share: float = 0.0
    """Of the GPU's memory, for vLLM while it samples."""
    fewest: int = 1
    """Tokens that a pass should have even if it must recompute layers."""

    @property
    def tokens(self) -> int:
        """Most in a micro-batch."""
        return max(min(int(self.room // self.shape.activations(0)), _MOST_TOKENS), min(self.fewest, self.limit), 1)

    @property
    def limit(self) -> int:
        """Most in a pass that recomputes every layer."""
        return int(self.room // self.shape.activations(self.shape.layers))

    def recomputed(self, tokens: int) -> int:
        """The fewest layers to checkpoint in a pass of this many tokens."""
        layers = self.shape.layers
        return next((count for count in range(layers) if tokens * self.shape.activations(count) <= self.room), layers)


def _layout(shape: Shape, strategy: Strategy, memory: float, processes: int, with_reference: bool) -> Layout:
    # Bytes a parameter: float32 weights, two Adam moments and the reference stay while vLLM samples. Gradients do not.
    resting, working = 12.0 + 4 * with_reference, 4.0
    if strategy == "replicate":  # autocast's copy of the weights, and DDP's of the gradients
        resting, working = resting + 4 * (processes > 1), working + 2
    else:
        resting, working = (part / processes if strategy == "shard" else 0 for part in (resting, working))
        shape = replace(shape, entering=shape.entering_sharded)
    # The output layer is whole on every GPU, and so for a moment are its gradients.
    free = _USABLE * memory - _RESERVED - resting * shape.parameters - 8 * shape.embedding
    room = free - working * shape.parameters - 6 * shape.embedding
    return Layout(shape, strategy, room, math.floor(100 * free / memory) / 100, _FEWEST_TOKENS[strategy])


def lay_out(shape: Shape, memory: float | None, processes: int, longest: int, rollouts: bool) -> Layout:
    """The fastest layout that holds the longest sequence, and a sampler if there are `rollouts`.

    `memory` is one GPU's, or None on a CPU.
    """
    if memory is None:
        return Layout(shape, "replicate", _CPU_ROOM)
    whole = _layout(shape, "replicate", memory, processes, rollouts)
    if processes == 1 or (whole.room >= memory / 2 and whole.limit >= longest):
        return whole
    sharded = _layout(shape, "shard", memory, processes, rollouts)
    # A sampler needs its bfloat16 weights, and as much again for its cache.
    if sharded.limit >= longest and (not rollouts or sharded.rollout_share * memory >= 4 * shape.parameters):
        return sharded
    return _layout(shape, "offload", memory, processes, rollouts)
