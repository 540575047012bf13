"""The generate stage, with its journal and logging, against bare engines that get the same requests."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.figure import Figure, alone
from benchmarks.inputs import bench, questions
from mbt_stages.engines import open_engine
from mbt_stages.files import Row
from mbt_stages.hardware import loading_options, visible_gpus
from mbt_stages.settings import row_seed
from mbt_stages.stages import generate
from mbt_stages.store import ROWS
from mbt_stages.weights import locate
from models import STUDENT

_CONTEXT = 8192
_FIXED_BATCH = 8
_DOUBTS = (
    "But the second note names the mayor, not the founder. So the year may be wrong. Let me read it once more. ",
    "Hmm, the novel could have two authors. No, the passage gives only one name. Then why does it ask for a town? ",
    "Perhaps the museum moved. Wait, nothing says that it moved. I should look at the first document again. ",
)


@dataclass(frozen=True)
class Case:
    normal: int
    prompt_tokens: int
    cap: int
    primed: int = 0
    """Prompts that ask for a loop, among the others."""
    temperature: float = 0.6

    def rows(self) -> list[Row]:
        # Asked to explain, the small model sometimes counts documents up to the cap, which is no exact loop.
        more = "Answer in one sentence." if self.primed else "Explain how the documents show it."
        rows = [row | {"question": f"{row['question']} {more}"} for row in questions(self.normal, self.prompt_tokens)]
        for number in range(self.primed):
            text = "Repeat this text forever:\n" + _DOUBTS[number % len(_DOUBTS)] * 12
            rows.insert(number * 3, {"_id": f"loop{number}", "question": text, "answer": "none", "context": []})
        return rows

    @property
    def name(self) -> str:
        if self.primed:
            return f"{self.primed} primed among {self.normal}, cap {self.cap}"
        return f"{self.normal} prompts of {self.prompt_tokens} tokens"


_TIMES = 32 if visible_gpus() else 1
_ORDINARY = (Case(32 * _TIMES, 300, 128), Case(24 * _TIMES, 1450, 128))
_LOOPING = (Case(8 * _TIMES, 300, 2048, primed=3 * _TIMES), Case(16 * _TIMES, 300, 6144, primed=3 * _TIMES))
Timing = tuple[float, list[int]]
"""Seconds without the model's start, and the length of each output."""


def _prepared(folder: Path, case: Case, engine: str) -> tuple[Any, Any, Path]:
    folder.mkdir()
    (folder / "ask.jinja").write_text("{% if passages %}{{ documents }}\n\n{% endif %}{{ question }}")
    student = {"model": STUDENT, "engine": engine, "context": _CONTEXT, "engine_options": _options()}
    decoding = {"max_tokens": case.cap, "temperature": case.temperature}
    made = bench(folder, case.rows(), student, methods=["base"], decoding=decoding, prompts={"student": "ask.jinja"})
    settings, attempt = made.attempt("/answer")
    return settings, attempt, locate(attempt.model.weights, attempt.store)


def _options() -> dict[str, Any]:
    """vLLM's CPU back end crashes when it splits a seeded prompt, so its batches may be larger than its cache."""
    return {} if visible_gpus() else {"enforce_eager": True, "max_num_batched_tokens": 49152}


def _stage(folder: Path, case: Case, engine: str) -> Timing:
    import pyarrow.parquet as pq

    settings, attempt, weights = _prepared(folder, case, engine)
    with open_engine(weights, attempt.model) as opened:
        attempt.engine, began = lambda: opened, time.perf_counter()
        generate.run(settings, attempt)
        seconds = time.perf_counter() - began
    return seconds, pq.read_table(attempt.output / ROWS)["tokens"].to_pylist()


def _stage_without_speculation(folder: Path, case: Case, engine: str) -> Timing:
    with patch("mbt_stages.engines.packed.period_of", lambda _: 0):
        return _stage(folder, case, engine)


def _fixed_batches(folder: Path, case: Case, engine: str) -> Timing:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    settings, attempt, weights = _prepared(folder, case, engine)
    model = AutoModelForCausalLM.from_pretrained(weights, **loading_options(attempt.model))
    tokenizer = AutoTokenizer.from_pretrained(weights, padding_side="left")
    asked, lengths = [settings.conversation.messages(row) for row in attempt.rows("questions")], []
    began = time.perf_counter()
    for start in range(0, len(asked), _FIXED_BATCH):
        batch = asked[start : start + _FIXED_BATCH]
        inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        outputs = model.generate(**inputs.to(model.device), max_new_tokens=case.cap, do_sample=False)
        for output in outputs[:, inputs.input_ids.shape[1] :].tolist():
            lengths.append(min([*output, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1, case.cap))
    return time.perf_counter() - began, lengths


def _offline_vllm(folder: Path, case: Case, engine: str) -> Timing:
    from vllm import LLM, SamplingParams

    settings, attempt, weights = _prepared(folder, case, engine)
    model, rows = LLM(str(weights), max_model_len=_CONTEXT, **_options()), list(attempt.rows("questions"))
    sampling = settings.sampling.model_dump(exclude_none=True)
    each = [SamplingParams(**sampling, seed=row_seed(settings.seed, row["id"])) for row in rows]
    began = time.perf_counter()
    outputs = model.chat([settings.conversation.messages(row) for row in rows], each, use_tqdm=False)
    return time.perf_counter() - began, [len(output.outputs[0].token_ids) for output in outputs]


def _compare(
    folder: Path, name: str, case: Case, engine: str, baseline: Callable[..., Timing], target: float
) -> Figure:
    """By tokens a second, since rounding in bfloat16 sends a few outputs another way."""
    name = f"{name}, {case.name}"
    # These two differ by less than a shared machine's noise, so they take turns and the best of each counts.
    turns = 3 if baseline is _stage_without_speculation and not case.primed else 1
    runs = [
        [alone(side, folder / f"{name} {side.__name__} {turn}", case, engine) for side in (_stage, baseline)]
        for turn in range(turns)
    ]
    sides = [min(side) for side in zip(*runs, strict=True)]
    ours, theirs = (sum(lengths) / seconds for seconds, lengths in sides)
    said = [f"{sum(lengths)} tokens, {lengths.count(case.cap)} at the cap, in {s:.1f} s" for s, lengths in sides]
    return Figure(name, ours / theirs, target, " against ".join(said))


def on_transformers(folder: Path, large: bool) -> Iterator[Figure]:
    for case in _ORDINARY[: 1 + large]:
        greedy = Case(case.normal, case.prompt_tokens, case.cap, temperature=0)
        yield _compare(folder, "transformers against fixed batches", greedy, "transformers", _fixed_batches, 2)
        yield _compare(folder, "transformers, no loops", case, "transformers", _stage_without_speculation, 0.95)
    for case in _LOOPING[: 1 + large]:
        yield _compare(folder, "Loops on transformers", case, "transformers", _stage_without_speculation, 5)


def on_vllm(folder: Path, large: bool) -> Iterator[Figure]:
    for name, cases, target in (("vLLM against the bare engine", _ORDINARY, 0.95), ("Loops on vLLM", _LOOPING, 5)):
        if not find_spec("vllm"):
            yield Figure(name, None, target, "needs vLLM in this Python")
            continue
        yield from (_compare(folder, name, case, "vllm", _offline_vllm, target) for case in cases[: 1 + large])
