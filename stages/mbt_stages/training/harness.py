"""What SFT and GRPO share: trainer arguments, curves, resumable checkpoints, and the final model."""

import math
import os
import shutil
import time
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers import AutoConfig, AutoModelForCausalLM, TrainerCallback

from mbt_stages.attempt import Attempt
from mbt_stages.chat import Chat
from mbt_stages.errors import UserError
from mbt_stages.settings import row_seed
from mbt_stages.store import CHECKPOINT
from mbt_stages.training.launch import Placement
from mbt_stages.weights import locate
from mbt_stages.work import Summary

_OUT_OF_MEMORY = "out-of-memory"
_UNUSED_LOGS = ("epoch", "step", "total_flos", "train_samples_per_second")


def shuffled(rows: int, seed: int, epoch: int) -> list[int]:
    return Random(row_seed(seed, "epoch", epoch)).sample(range(rows), rows)


def longest_first(lengths: list[int], count: int) -> list[int]:
    """The rows of a smoke run, repeated if there are too few."""
    return list(islice(cycle(sorted(range(len(lengths)), key=lambda index: -lengths[index])), count))


def fitted(rows: int, out_of: int) -> Summary:
    return Summary(rows=rows, dropped={"too long": out_of - rows} if rows < out_of else {})


class Harness(TrainerCallback):
    def __init__(self, attempt: Attempt, placement: Placement, seed: int) -> None:
        self.attempt, self.placement, self._seed = attempt, placement, seed
        self.start = locate(attempt.model.weights, attempt.store)
        self.chat = Chat(self.start, attempt.model)
        self.processes = int(os.environ.get("WORLD_SIZE", "1"))
        self.is_main = os.environ.get("RANK", "0") == "0"
        self.times_out_of_memory = len(attempt.left_behind(_OUT_OF_MEMORY))
        self._marker, self._save_multiple = "", 1
        self._saved = time.monotonic()

    def load_model(self) -> Any:
        """Float32 master weights: at a learning rate of 1e-6, most updates to bfloat16 ones round to nothing."""
        model = AutoModelForCausalLM.from_pretrained(self.start, dtype=torch.float32, **self.attempt.model.trust)
        model.generation_config.eos_token_id = self.chat.stop_tokens(model.generation_config)
        return model

    def arguments(self) -> dict[str, Any]:
        return {
            "output_dir": str(self.attempt.folder),
            "seed": self._seed,
            "per_device_train_batch_size": 1,
            "remove_unused_columns": False,
            "save_strategy": "no",
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "report_to": "none",
            "disable_tqdm": True,
        }

    def train(self, trainer: Any, summary: Summary, save_multiple: int = 1) -> Summary:
        """Trains from the latest whole checkpoint of any attempt. The summary gains the last point of each curve."""
        self._save_multiple = save_multiple
        # Written last, so a checkpoint without it was cut short. FSDP's checkpoints load only under FSDP.
        self._marker = "complete-sharded" if trainer.is_fsdp_enabled else "complete"
        trainer.add_callback(self)
        if trainer.padded_because:
            summary.warning = f"ran padded and without shared prompts, which is slower: {trainer.padded_because}"
            print(f"This step {summary.warning}.", flush=True)
        whole = [marker.parent for marker in self.attempt.left_behind(f"checkpoint-*/{self._marker}")]
        latest = max(whole, key=_update_of, default=None)
        if latest:
            print(f"Resuming from {latest.name}", flush=True)
        try:
            trainer.train(resume_from_checkpoint=latest and str(latest))
        except torch.OutOfMemoryError:
            (self.attempt.folder / _OUT_OF_MEMORY).touch()
            raise
        self._export(trainer)
        summary.metrics = {name: v for logs in trainer.state.log_history for name, v in _numbers(logs).items()}
        return summary

    def _export(self, trainer: Any) -> None:
        gathered = self.attempt.folder / "float32"
        trainer.save_model(str(gathered))
        if self.is_main:
            target, trust = self.attempt.output / CHECKPOINT, self.attempt.model.trust
            model = AutoModelForCausalLM.from_pretrained(gathered, dtype=self.attempt.model.dtype, **trust)
            start = AutoConfig.from_pretrained(self.start, **trust).get_text_config()
            model.config.get_text_config().use_cache = getattr(start, "use_cache", None)  # the trainer turns it off
            model.save_pretrained(target)
            self.chat.tokenizer.save_pretrained(target)

    def pulse(self) -> None:
        if self.is_main:
            self.attempt.pulse()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if not all(math.isfinite(logs.get(name, 0)) for name in ("loss", "grad_norm")):
            raise UserError(f"Training diverged at update {state.global_step}. Lower its `learning_rate`.")
        if self.is_main:
            self.attempt.log(state.global_step, _numbers(logs))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.is_main:
            self.attempt.progress(state.global_step, state.max_steps)
        # Every process must take the same decision, so the first one's clock decides.
        [due] = broadcast_object_list([time.monotonic() - self._saved >= 60 * self.placement.checkpoint_minutes])
        control.should_save = (
            due and state.global_step % self._save_multiple == 0 and state.global_step < state.max_steps
        )

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        PartialState().wait_for_everyone()
        if self.is_main:
            Path(args.output_dir, f"checkpoint-{state.global_step}", self._marker).touch()
            # Those of earlier attempts too, or every eviction would leave one behind.
            for older in self.attempt.left_behind("checkpoint-*"):
                if _update_of(older) < state.global_step:
                    for marker in older.glob("complete*"):
                        marker.unlink(missing_ok=True)
                    shutil.rmtree(older, ignore_errors=True)
        self._saved = time.monotonic()


def _update_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def _numbers(logs: dict[str, Any]) -> dict[str, float]:
    return {name: float(v) for name, v in logs.items() if name not in _UNUSED_LOGS and math.isfinite(v)}
