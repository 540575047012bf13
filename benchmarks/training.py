"""GRPO and SFT: the real stages against TRL, on the same weights and tokens."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import TrainerCallback

from benchmarks import trl_baselines as trl
from benchmarks.figure import Figure, alone, faster
from benchmarks.inputs import OUTPUT_TOKENS, about, bench, questions, qwen3_shaped
from mbt_stages.hardware import visible_gpus
from mbt_stages.training import grpo, sft
from mbt_stages.training.harness import Harness
from models import STUDENT
from support import write_jsonl

_GROUP = 8
_TOUCHED_BYTES = 11 * 2**30
_WARM = 2 if visible_gpus() else 0
"""Updates that are not timed. A CPU compiles nothing."""
_LIGER = "; TRL without Liger, which is not installed" if visible_gpus() and not trl.HAS_LIGER else ""


@dataclass(frozen=True)
class Case:
    shape: str
    model: str
    sequences: int
    """In an update."""
    micro_batch: int
    """TRL's."""
    updates: int = _WARM + 2 if visible_gpus() else 1

    @property
    def name(self) -> str:
        return f"{self.shape}, {self.sequences} sequences"


def _cases(folder: Path, large: bool, sizes: tuple[str, ...], on_cpu: tuple[int, int]) -> Iterator[Case]:
    if visible_gpus():
        for size in sizes if large else sizes[:1]:
            shape = f"Qwen3-{size}" + " with half its layers" * (size == "4B")
            micro_batch = {"0.6B": 8 if trl.HAS_LIGER else 4}.get(size, 2)
            yield Case(shape, str(alone(qwen3_shaped, folder, size)), 128, micro_batch)
    else:
        yield from (Case("SmolLM2-135M on a CPU", STUDENT, count, 1) for count in on_cpu[: 1 + large])


def _needs_gpu(name: str, targets: dict[str, float]) -> Iterator[Figure]:
    if not visible_gpus():
        yield from (Figure(f"{name}, Qwen3-{size}", None, target, "needs a GPU") for size, target in targets.items())


class _Clock(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._stamps: list[float] = []
        self.logs: list[dict[str, float]] = []
        trainer.add_callback(self)
        if not visible_gpus():  # a process pays for fresh memory once, in the first of many updates
            torch.ones(_TOUCHED_BYTES, dtype=torch.uint8)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if visible_gpus():
            torch.cuda.synchronize()
        self._stamps.append(time.perf_counter())

    on_train_begin = on_step_end

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        self.logs.append(logs)

    @property
    def seconds(self) -> float:
        """Of an update."""
        return (self._stamps[-1] - self._stamps[_WARM]) / (len(self._stamps) - 1 - _WARM)


def _agreement(theirs: dict[str, float], ours: dict[str, float]) -> str:
    return f"; first gradient's norm {ours['grad_norm']:.4g} against {theirs['grad_norm']:.4g}{_LIGER}"


class _Replay:
    """Both sides get the same outputs for the same prompts, and the same reward for each."""

    def sample(self, prompts: list[list[int]], _: object = None) -> list[list[int]]:
        randoms = (Random(f"{prompt} {number % _GROUP}") for number, prompt in enumerate(prompts))
        return [random.choices(range(100, 40_000), k=about(random, OUTPUT_TOKENS, 0.2)) for random in randoms]


def _rewards(outputs: list[list[int]]) -> list[float]:
    return [float(len(output) % 2) for output in outputs]


def _grpo(folder: Path, case: Case, engine: str, ours: bool) -> tuple[float, dict[str, float]]:
    student, prompts = {"model": case.model, "engine": engine}, case.sequences // _GROUP
    options = {"steps": case.updates, "batch_size": prompts, "max_tokens": OUTPUT_TOKENS if engine == "vllm" else 1024}
    made = bench(folder, questions(prompts * case.updates), student, methods=["grpo"], grpo=options)
    settings, attempt = made.attempt("/grpo")
    harness, rows = Harness(attempt, settings.options, 0), list(attempt.rows("questions"))
    if ours:
        trainer, summary = grpo.build_trainer(settings, harness)
        trainer._rewards = lambda questions, outputs: [(r, r) for r in _rewards(outputs)]  # type: ignore[method-assign]
        if engine == "vllm":
            trainer.rollouts.vllm.generation_kwargs.update(ignore_eos=True, stop_token_ids=[])  # type: ignore[attr-defined]
        else:
            trainer.rollouts = _Replay()
        clock = _Clock(trainer)
        harness.train(trainer, summary)
        return clock.seconds, clock.logs[_WARM if engine == "vllm" else 0]

    def replay(asked: list[Any], _: object) -> dict[str, Any]:
        tokens = [harness.chat.prompt(messages) for messages in asked]
        return {"prompt_ids": tokens, "completion_ids": _Replay().sample(tokens), "logprobs": None}

    asked = [settings.conversation.messages(rows[i]) for i in grpo.prompt_order(len(rows), settings.options, 0)]
    longest = max(len(harness.chat.prompt(messages)) for messages in asked) + OUTPUT_TOKENS
    on_vllm = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": longest}
    on_vllm |= {"vllm_gpu_memory_utilization": 0.45}
    on_vllm |= {"vllm_enable_sleep_mode": visible_gpus() > 0, "generation_kwargs": {"ignore_eos": True}}
    stock = trl.grpo_trainer(
        harness.start,
        (attempt.folder, attempt.model, case.micro_batch, case.sequences, case.updates),
        asked,
        lambda completion_ids, **_: _rewards(completion_ids),
        max_completion_length=options["max_tokens"],
        **(on_vllm if engine == "vllm" else {"rollout_func": replay}),
    )
    clock = _Clock(stock)
    stock.train()
    return clock.seconds, clock.logs[0]


def _both(folder: Path, case: Case, engine: str) -> list[tuple[float, dict[str, float]]]:
    return [alone(_grpo, folder / f"{case.name} {ours}", case, engine, ours) for ours in (False, True)]


def grpo_update(folder: Path, large: bool) -> Iterator[Figure]:
    for case in _cases(folder, large, ("0.6B", "1.7B", "4B"), (8, 24)):
        (theirs, their_logs), (ours, logs) = _both(folder, case, "transformers")
        # TRL divides by the sample standard deviation, and Eq. 8 by the population's.
        their_logs["grad_norm"] *= (_GROUP / (_GROUP - 1)) ** 0.5
        yield faster(
            f"GRPO update, {case.name}", theirs, ours, 3 if visible_gpus() else 2.5, _agreement(their_logs, logs)
        )
    yield from _needs_gpu("GRPO update", {"0.6B": 3, "1.7B": 3, "4B": 3})


def grpo_step(folder: Path, large: bool) -> Iterator[Figure]:
    if not find_spec("vllm"):
        yield Figure("GRPO step on vLLM", None, 2, "needs vLLM in this Python")
        return
    for case in _cases(folder, large, ("0.6B", "1.7B"), (8, 16)):
        (theirs, _), (ours, logs) = _both(folder, case, "vllm")
        shares = ", ".join(f"{logs[f'time_share/{part}']:.0%} {part}" for part in ("rollout", "reference", "update"))
        yield faster(f"GRPO step on vLLM, {case.name}", theirs, ours, 2, f"; ours is {shares}{_LIGER}")
    yield from _needs_gpu("GRPO step on vLLM", {"0.6B": 2, "1.7B": 2})


def _sft(folder: Path, case: Case, side: str) -> tuple[float, dict[str, float]]:
    random, rows = Random(2), list(questions(case.sequences * case.updates))
    sentences = [sentence for _, passage in rows[0]["context"] for sentence in passage]
    traces = [
        {"id": row["_id"], "trace": " ".join(random.choices(sentences, k=about(random, OUTPUT_TOKENS / 10.5, 0.2)))}
        for row in rows
    ]
    folder.mkdir()
    methods = [{"method": "mbt-s-sft", "traces": str(write_jsonl(folder / "traces.jsonl", traces))}]
    made = bench(folder, rows, {"model": case.model}, methods=methods, sft={"batch_size": case.sequences})
    settings, attempt = made.attempt("/sft")
    harness = Harness(attempt, settings.options, 0)
    if side == "ours":
        trainer, summary = sft.build_trainer(settings, harness)
        clock = _Clock(trainer)
        harness.train(trainer, summary)
    else:
        examples = list(sft.examples(settings, harness))
        order = [examples[row] for batch in sft.batches_of(len(examples), settings.options, 0) for row in batch]
        micro_batch = 2 if side == "paper" else max(case.micro_batch, 4) if visible_gpus() else 1
        layout = (attempt.folder, attempt.model, micro_batch, case.sequences, case.updates)
        stock = trl.sft_trainer(harness.start, layout, order, tuned=side == "tuned")
        clock = _Clock(stock)
        stock.train()
    return clock.seconds, clock.logs[0]


def sft_update(folder: Path, large: bool) -> Iterator[Figure]:
    targets = {"0.6B": 3.5, "4B": 1.4}
    for case in _cases(folder, large, tuple(targets), (2, 8)):
        ours, logs = alone(_sft, folder / f"{case.name} ours", case, "ours")
        target = targets.get(case.shape.removeprefix("Qwen3-").split()[0], 1)
        for side, name, least in (("paper", "the paper's recipe", target), ("tuned", "tuned TRL", 1)):
            theirs, their_logs = alone(_sft, folder / f"{case.name} {side}", case, side)
            yield faster(f"SFT against {name}, {case.name}", theirs, ours, least, _agreement(their_logs, logs))
    yield from _needs_gpu("SFT against the paper's recipe", targets)
