"""Stock TRL, set as well as we know how, and as the paper set it. Both keep float32 master weights, as we do."""

from collections.abc import Callable
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from mbt_stages.attention import Branches, Head
from mbt_stages.hardware import computes_in_bfloat16, visible_gpus
from mbt_stages.model import Model

HAS_LIGER = bool(visible_gpus() and find_spec("liger_kernel"))


class _Unpadded:
    """What transformers' FlashAttention path does, on the kernel that we use. It needs no flash-attn package."""

    def __init__(self) -> None:
        self._of: Tensor | None = None

    def __call__(self, layer: object, *tensors: Tensor, position_ids: Tensor, **options: Any) -> tuple[Tensor, None]:
        *parts, mask = tensors
        rows, _, length, _ = parts[0].shape
        if self._of is not position_ids:  # once a pass
            self._of, self._kept = position_ids, None if mask is None else mask.flatten().nonzero()[:, 0]
            firsts = (position_ids.expand(rows, -1).flatten() == 0).nonzero()[:, 0].tolist()
            ends = [*firsts[1:], rows * length] if mask is None else list(accumulate(mask.sum(1).tolist()))
            self._pack = Branches(
                [(range(0), range(*pair)) for pair in zip([0, *ends], ends, strict=False)], parts[0].device
            )
        flat = [part.transpose(1, 2).flatten(0, 1).to(parts[2].dtype) for part in parts]
        query, key, value = flat if self._kept is None else (part.index_select(0, self._kept) for part in flat)
        output = self._pack.attend(query, key, value, Head(options["scaling"], None))
        if self._kept is not None:
            output = output.new_zeros(rows * length, *output.shape[1:]).index_copy(0, self._kept, output)
        return output.unflatten(0, (rows, length)), None


AttentionInterface.register("unpadded", _Unpadded())
AttentionMaskInterface.register("unpadded", lambda attention_mask=None, **_: attention_mask)


def _common(folder: Path, model: Model, micro_batch: int, sequences: int, updates: int) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "max_steps": updates,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": sequences // micro_batch,
        "bf16": computes_in_bfloat16(model),
        "use_cpu": not visible_gpus(),
        "use_liger_kernel": HAS_LIGER,
        "shuffle_dataset": False,
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def _load(weights: Path) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32, attn_implementation="unpadded")
    return model, AutoTokenizer.from_pretrained(weights)


def grpo_trainer(
    weights: Path,
    layout: tuple[Path, Model, int, int, int],
    prompts: list[Any],
    reward: Callable[..., Any],
    **more: Any,
) -> Any:
    """Eq. 9, with no checkpointing. TRL fuses the loss by itself."""
    replay, (model, tokenizer) = more.pop("rollout_func", None), _load(weights)
    arguments = GRPOConfig(
        **_common(*layout),
        **more,
        gradient_checkpointing=False,
        num_generations=8,
        loss_type="grpo",
        beta=1e-3,
        use_bias_correction_kl=False,
        vllm_importance_sampling_correction=False,
    )
    rows = Dataset.from_dict({"prompt": prompts})
    return GRPOTrainer(model, reward, arguments, rows, processing_class=tokenizer, rollout_func=replay)


def sft_trainer(weights: Path, layout: tuple[Path, Model, int, int, int], rows: list[Any], tuned: bool) -> Any:
    model, tokenizer = _load(weights)
    arguments = SFTConfig(
        **_common(*layout),
        gradient_checkpointing=not tuned,
        padding_free=tuned,
        train_sampling_strategy="sequential",
        max_length=None,
        completion_only_loss=True,
    )
    pairs = [{"input_ids": [*p, *t], "completion_mask": [0] * len(p) + [1] * len(t)} for p, t in rows]
    return SFTTrainer(model, arguments, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer)
