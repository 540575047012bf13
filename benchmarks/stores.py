"""A store in which a spec has finished, with seeded rows of the right size and no meaning."""

import getpass
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mbt_runner.compiler import compile_spec
from mbt_runner.experiment import Experiment
from mbt_runner.pins import Pin
from mbt_runner.records import Records
from mbt_runner.sources import Sources
from mbt_runner.spec.load import load_spec
from mbt_stages.files import write_record
from mbt_stages.settings import digest
from mbt_stages.store import MANIFEST, ROWS, Store
from mbt_stages.work import Manifest, Step, Summary
from support import NO_GPU, fixed_pin

_PARAGRAPHS, _WORDS, _TEXTS, _VARIANTS = 8, 65, 4000, 12
_LABELS = json.dumps({**{f"p{number + 1}": "progress" for number in range(_PARAGRAPHS)}, "reached": 3})


@cache
def _texts() -> pa.Array:
    """Made-up words with a language's frequencies, as long as a trace of 700 tokens."""
    random = np.random.default_rng(0)
    words = np.array(["".join(map(chr, random.integers(97, 123, size))) for size in random.integers(2, 8, 20_000)])
    drawn = words[random.zipf(1.2, (_TEXTS, _PARAGRAPHS, _WORDS)) % len(words)].tolist()
    return pa.array(["\n\n".join(map(" ".join, paragraphs)) for paragraphs in drawn])


def _text_columns(step: Step, rows: int, random: np.random.Generator) -> dict[str, Any]:
    texts = _texts().take(random.integers(_TEXTS, size=rows))
    if step.stage in ("generate", "select"):
        ending = {"final": np.full(rows, "<answer>x</answer>"), "cut_off": np.full(rows, False)}
        return {"reasoning": texts, **ending, "tokens": np.full(rows, 700), "error": pa.nulls(rows, pa.string())}
    passages = pa.ListArray.from_arrays(
        np.arange(rows + 1), pa.table({"title": [""] * rows, "text": texts}).to_struct_array().chunk(0)
    )
    return {
        "question": pc.utf8_slice_codeunits(texts, 0, 90),
        "answer": ["x"] * rows,
        "aliases": [["y"]] * rows,
        "passages": passages,
    }


def _columns(step: Step, rows: int, random: np.random.Generator) -> dict[str, Any]:
    def share(chance: float) -> Any:
        return random.random(rows) < chance

    sentences = random.integers(10, 60, rows)
    if step.stage == "score":
        tokens = (random.gamma(3, 230, rows) + 5).astype("int32")
        scores = {"em": share(0.4) * 1.0, "f1": random.random(rows), "substring": share(0.7), "tokens": tokens}
        return scores | {"prediction": np.full(rows, "x"), "degenerate": share(0.01), "sentences": sentences}
    until_answer, redundant = (random.binomial(sentences, chance) for chance in (0.6, 0.2))
    by_rubric: dict[str, dict[str, Any]] = {
        "answer": {"verdict": np.where(share(0.55), "correct", "incorrect")},
        "inclusion": {"included": share(0.7)},
        "rrp": {"sentences": sentences, "until_answer": until_answer, "redundant": redundant}
        | {"reply": [_LABELS] * rows, "error": pa.nulls(rows, pa.string())},
        "mqi": {"level": random.binomial(5, 0.6, rows), **{f"phase{n}": share(0.8) for n in range(1, 6)}},
    }
    return by_rubric[step.settings["rubric"]] if step.stage == "judge" else _text_columns(step, rows, random)


def finished_store(root: Path, spec: Path, settings: list[str], times: float = 1) -> Experiment:
    """Each evaluation has `times` as many rows as its dataset. The store's pins stand in for the hub."""
    store, loaded, random = Store(root), load_spec(spec, settings), np.random.default_rng(0)

    def pin(*wanted: str) -> Pin:
        found: Pin = fixed_pin(*wanted)
        write_record(store.root / "pins" / f"{digest(*wanted)}.json", found)
        return found

    experiment = compile_spec(loaded, loaded.cells, Sources(pin), NO_GPU)
    store.create()
    Records(store).save(experiment, getpass.getuser(), force=False)
    evaluations = [evaluation for cell in experiment.cells for evaluation in cell.evaluations.values()]
    read = {key for evaluation in evaluations for key in (evaluation.questions, evaluation.outputs, *evaluation.ends)}
    selects = [step for step in experiment.steps.values() if step.stage == "select"]
    read |= {step.key for step in selects if "draft" in experiment.steps[step.inputs["outputs"]].inputs}
    read |= {
        key for step in experiment.steps.values() if "draft" in step.inputs for key in (step.key, *step.inputs.values())
    }
    alike: dict[int, list[Path]] = {}
    ids = pa.array(
        [f"{row:024x}" for row in range(int(times * max(experiment.steps[e.questions].rows for e in evaluations)))]
    )
    for key, step in experiment.steps.items():
        rows = int(times * step.rows)
        manifest = Manifest(step=step, summary=Summary(rows=rows), libraries={}, hardware={}, finished=0, seconds=0)
        write_record(store.step(key) / MANIFEST, manifest)
        path, rows = store.step(key) / ROWS, min(rows, len(ids))
        earlier = alike.setdefault(rows, []) if step.stage == "generate" else []
        if key in read and len(earlier) >= _VARIANTS:  # cells share a few files of traces, which saves gigabytes
            path.hardlink_to(earlier[-_VARIANTS])
        elif key in read:
            table = pa.table({"id": ids[:rows], **_columns(step, rows, random)})
            pq.write_table(table, path, compression="zstd", row_group_size=1024)
        earlier += [path] * (key in read)
    return experiment
