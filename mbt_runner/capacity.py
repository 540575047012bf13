"""How many GPUs a step asks for, and which pools can give them."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pydantic import BaseModel

from mbt_k8s.site import Pool
from mbt_stages.errors import UserError
from mbt_stages.training.memory import GIB
from mbt_stages.work import Step

_PAPER_TRAINING_GPUS = 4
# As multiples of the bfloat16 weights. Generation needs room for its cache. Training holds float32 weights,
# gradients, two Adam moments and a reference (10), and activations.
# With that state offloaded to the host, each GPU still needs room for a sampler.
_GENERATION_MEMORY, TRAINING_MEMORY, _OFFLOADED_MEMORY = 1.5, 14, 3
_CPU = Pool(name="cpu", per_node=1, budget=1)


class Size(NamedTuple):
    gpus: int
    gpu_gib: float


def widest(pool: Pool, spans_nodes: bool) -> int:
    return pool.budget if spans_nodes else min(pool.budget, pool.per_node)


def holds(pool: Pool, step: Step) -> bool:
    return pool.memory_gib >= step.gpu_gib and step.gpus <= widest(pool, step.kind == "training")


def _to_hold(size: float, pool: Pool) -> int:
    return max(math.ceil(size / (pool.memory_gib * GIB)), 1)


class Capacity(BaseModel):
    """The GPUs that a runtime may use. With none, the CPU counts as one, so one model runs at a time."""

    gpu_pools: list[Pool]

    @classmethod
    def alike(cls, gpus: int, memory_gib: float) -> "Capacity":
        """Of one machine."""
        return cls(gpu_pools=[Pool(budget=gpus, per_node=gpus, memory_gib=memory_gib)] if gpus else [])

    @property
    def pools(self) -> list[Pool]:
        return self.gpu_pools or [_CPU]

    @property
    def budget(self) -> int:
        return sum(pool.budget for pool in self.pools)

    def for_generation(self, size: int, asked: int | None) -> Size:
        """The fewest GPUs that hold the model. Tensor parallelism needs a power of two."""
        needed = _GENERATION_MEMORY * size
        return self._sized(needed, lambda pool: asked or 1 << (_to_hold(needed, pool) - 1).bit_length(), False)

    def for_training(self, size: int, batch: int, asked: int | None) -> Size:
        """A number that divides the batch, so that every GPU has the same share of it."""

        def count(pool: Pool) -> int:
            needed = _to_hold(TRAINING_MEMORY * size, pool)
            sharing = max(count for count in range(1, pool.budget + 1) if batch % count == 0)
            if needed > sharing > 1 and _to_hold(_OFFLOADED_MEMORY * size, pool) == 1:
                return sharing
            dividing = [count for count in range(needed, batch + 1) if batch % count == 0] or [batch]
            usual = [count for count in dividing if count <= min(_PAPER_TRAINING_GPUS, widest(pool, False))]
            return max(usual, default=dividing[0])

        return self._sized(TRAINING_MEMORY * size, lambda pool: asked or count(pool), True)

    def _sized(self, needed: float, count: Callable[[Pool], int], spans_nodes: bool) -> Size:
        """For the largest GPUs of which there are enough. Any smaller ones that the same number fits will do too."""
        if not self.gpu_pools:
            return Size(1, 0)
        pools = sorted(self.gpu_pools, key=lambda pool: -pool.memory_gib)
        pool = next((pool for pool in pools if count(pool) <= widest(pool, spans_nodes)), pools[0])
        return Size(count(pool), min(needed / count(pool) / GIB, pool.memory_gib))

    def misfit(self, step: Step) -> str:
        """Why no pool can run a step, if none can."""
        if not step.gpus or any(holds(pool, step) for pool in self.pools):
            return ""
        offers = " or ".join(f"{widest(p, step.kind == 'training')} of {p.memory_gib:.0f} GiB" for p in self.pools)
        return (
            f"needs {step.gpus} GPUs of {math.ceil(step.gpu_gib)} GiB, and can have {offers} here. "
            "Provide more, or apply the spec with a smaller model or a lower `gpus`."
        )

    def check(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if misfit := self.misfit(step):
                raise UserError(f"{step.name} {misfit}")
