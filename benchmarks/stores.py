"""A store in which a spec has finished, with seeded rows of the right size and no meaning."""

import getpass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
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
        "rrp": {"sentences": sentences, "until_answer": until_answer, "redundant": redundant},
        "mqi": {"level": random.binomial(5, 0.6, rows), **{f"phase{n}": share(0.8) for n in range(1, 6)}},
    }
    return by_rubric.get(step.settings.get("rubric", ""), {})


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
    read = {key for cell in experiment.cells for e in cell.evaluations.values() for key in (e.questions, *e.ends)}
    ids = pa.array([f"{row:024x}" for row in range(int(times * max(experiment.steps[key].rows for key in read)))])
    for key, step in experiment.steps.items():
        rows = int(times * step.rows)
        manifest = Manifest(step=step, summary=Summary(rows=rows), libraries={}, hardware={}, finished=0, seconds=0)
        write_record(store.step(key) / MANIFEST, manifest)
        if key in read:
            table = pa.table({"id": ids[:rows], **_columns(step, rows, random)})
            pq.write_table(table, store.step(key) / ROWS, compression="zstd")
    return experiment
