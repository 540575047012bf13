"""What this container runs on."""

import os
import platform
import sys
from importlib import metadata
from typing import Any

from mbt_stages.model import Model

CPUS_PER_GPU = 4
_LIBRARIES = ("mbt-runner", "torch", "transformers", "trl", "vllm", "datasets", "pyarrow")


def visible_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def gpu_memory() -> int | None:
    """Bytes of the smallest GPU."""
    import torch

    return min((torch.cuda.get_device_properties(gpu).total_memory for gpu in range(visible_gpus())), default=None)


def computes_in_bfloat16(model: Model) -> bool:
    """Hardware with no bfloat16 instructions emulates them very slowly, so it computes in float32."""
    import torch

    if model.dtype != "bfloat16":
        return False
    if visible_gpus():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def loading_options(model: Model) -> dict[str, Any]:
    """For `from_pretrained`, of a model that will not be trained."""
    return {
        "dtype": "bfloat16" if computes_in_bfloat16(model) else "float32",
        "device_map": "auto" if visible_gpus() else None,
        **model.trust,
    }


def describe() -> dict[str, str]:
    found = {"host": platform.node(), "machine": platform.machine(), "cpus": str(os.cpu_count())}
    if (torch := sys.modules.get("torch")) and visible_gpus():
        found |= {"gpu": torch.cuda.get_device_name(), "gpus": str(visible_gpus())}
    return found


def libraries() -> dict[str, str]:
    return {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
