"""How many GPUs, CPUs and how much memory a step asks for."""

import math
from collections.abc import Iterable

from pydantic import BaseModel

from mbt_k8s.site import Site
from mbt_stages.errors import UserError
from mbt_stages.hardware import CPUS_PER_GPU
from mbt_stages.training.memory import GIB
from mbt_stages.work import Job, Step

_PAPER_TRAINING_GPUS = 4
# As multiples of the bfloat16 weights. Generation needs room for its cache. Training holds float32 weights,
# gradients, two Adam moments and a reference (10), and activations.
# With that state offloaded to the host, each GPU still needs room for a sampler.
_GENERATION_MEMORY, _TRAINING_MEMORY, _OFFLOADED_MEMORY = 1.5, 14, 3
_STATE = 10


class Capacity(BaseModel):
    """The GPUs that a runtime may use. With none, the CPU counts as one, so one model runs at a time."""

    gpus: int
    per_node: int
    memory_gib: float
    has_vllm: bool = True

    @classmethod
    def of(cls, site: Site) -> "Capacity":
        return cls(gpus=site.gpu.budget, per_node=site.gpu.per_node, memory_gib=site.gpu.memory_gib)

    @property
    def budget(self) -> int:
        return max(self.gpus, 1)

    @property
    def widest(self) -> int:
        return max(min(self.gpus, self.per_node), 1)

    def for_generation(self, size: int, asked: int | None) -> int:
        """The fewest GPUs that hold the model. Tensor parallelism needs a power of two."""
        if not self.gpus:
            return 1
        return asked or 1 << (self._to_hold(_GENERATION_MEMORY * size) - 1).bit_length()

    def replicas(self, gpus: int, asked: int | None) -> int:
        """The most copies of a model that one Job may run."""
        fitting = max(self.widest // gpus, 1) if self.has_vllm else 1
        return min(fitting, asked or fitting)

    def for_training(self, size: int, batch: int, asked: int | None) -> int:
        """A number that divides the batch, so that every GPU has the same share of it."""
        if not self.gpus:
            return 1
        needed = self._to_hold(_TRAINING_MEMORY * size)
        sharing = max(count for count in range(1, self.widest + 1) if batch % count == 0)
        if needed > sharing > 1 and self._to_hold(_OFFLOADED_MEMORY * size) == 1:
            return asked or sharing
        dividing = [count for count in range(needed, batch + 1) if batch % count == 0] or [batch]
        usual = [count for count in dividing if count <= min(_PAPER_TRAINING_GPUS, self.widest)]
        return asked or max(usual, default=dividing[0])

    def check(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if step.gpus > self.widest:
                raise UserError(
                    f"{step.name} needs {step.gpus} GPUs of {self.memory_gib:.0f} GiB, and a Job here can have "
                    f"{self.widest}. Provide more, choose a smaller model, or set a lower `gpus` for it in the spec."
                )

    def _to_hold(self, size: float) -> int:
        return max(math.ceil(size / (self.memory_gib * GIB)), 1)


def host_resources(job: Job, gpu_gib: float) -> tuple[int, int]:
    """CPUs and GiB of memory. Each training process reads a float32 policy and reference before sharding them."""
    if job.model is None:
        return 1, 4
    weights = job.model.weights.size / GIB
    extra = weights
    if job.steps[0].kind == "training":
        may_offload = _TRAINING_MEMORY * weights > job.gpus * gpu_gib
        extra = weights * (4 * job.gpus + _STATE * may_offload)
    return CPUS_PER_GPU * job.gpus, math.ceil(12 * job.gpus + extra)
