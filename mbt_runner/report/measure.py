"""Computes the metrics of one evaluation, from whichever of its steps are finished."""

from collections.abc import Set
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mbt_runner.experiment import Evaluation
from mbt_runner.report.bootstrap import Bootstrap
from mbt_runner.report.equations import Floats, aes, mqi, reach_redundancy
from mbt_stages.phases import PHASE_COLUMNS
from mbt_stages.store import ROWS, Store

OWN = "own:"
"""Keeps a user's metric apart from a statistic of the same name."""
_RRP = ("arrival", "redundancy", "rrp")


class Statistic(NamedTuple):
    draws: Floats
    n: int
    """The questions that it rests on."""


@dataclass
class Measured:
    statistics: dict[str, Statistic]
    """The metrics that need no base, and the means from which the others are made."""
    bootstrap: Bootstrap
    rrp_counts: tuple[Floats, Floats] | None = None
    """Sentences until the answer, and redundant ones, by question."""


@dataclass
class Measurer:
    store: Store
    finished: Set[str]
    resamples: int
    _questions: dict[str, tuple[pa.ChunkedArray, Bootstrap]] = field(default_factory=dict)

    def measure(self, evaluation: Evaluation) -> Measured | None:
        if evaluation.score not in self.finished:
            return None
        if evaluation.questions not in self._questions:
            ids = pq.ParquetFile(self.store.step(evaluation.questions) / ROWS).read(["id"])["id"]
            self._questions[evaluation.questions] = ids, Bootstrap(len(ids), self.resamples)
        ids, bootstrap = self._questions[evaluation.questions]
        steps = [("score", evaluation.score), *evaluation.judges.items()]
        read = {name: self._columns(key, ids) for name, key in steps if key in self.finished}
        columns = _by_question(read, is_judged="answer" in evaluation.judges)
        own = {name: key for name, key in evaluation.own.items() if key in self.finished}
        columns |= {OWN + name: self._columns(key, ids)["value"] for name, key in own.items()}
        means = bootstrap.means(np.stack(list(columns.values())))
        sizes = [int(np.count_nonzero(~np.isnan(column))) for column in columns.values()]
        statistics = dict(zip(columns, map(Statistic, means, sizes), strict=True))
        degenerate = statistics["degen"]
        statistics["degen"] = Statistic(np.round(degenerate.draws * degenerate.n, 6), degenerate.n)
        counts = (read["rrp"]["until_answer"], read["rrp"]["redundant"]) if "rrp" in read else None
        return Measured(statistics, bootstrap, counts)

    def _columns(self, key: str, ids: pa.ChunkedArray) -> dict[str, Floats]:
        """A step's numbers for every question, and NaN for those that it left out."""
        file = pq.ParquetFile(self.store.step(key) / ROWS)
        table = file.read([name for name in file.schema_arrow.names if name not in ("request", "reply", "error")])
        columns = dict(zip(table.column_names, table.columns, strict=True))
        places = pc.index_in(ids, columns.pop("id"))
        if "prediction" in columns:
            columns["prediction"] = pc.is_valid(columns["prediction"])
        if "verdict" in columns:
            columns["verdict"] = pc.equal(columns["verdict"], "correct")
        return {name: column.cast(pa.float64()).take(places).to_numpy() for name, column in columns.items()}


def _by_question(read: dict[str, dict[str, Floats]], is_judged: bool) -> dict[str, Floats]:
    """The values whose mean is each statistic. NaN leaves a question out."""

    def only(values: Floats, flags: Floats, wanted: int) -> Floats:
        return np.where(flags == wanted, values, np.nan)

    score = read["score"]
    columns = {
        "em": 100 * score["em"],
        "f1": 100 * score["f1"],
        "no_answer": 100 * (1 - score["prediction"]),
        "degen": score["degenerate"],
        "len": score["tokens"],
        "len_valid": only(score["tokens"], score["degenerate"], 0),
        "sentences": only(score["sentences"], score["degenerate"], 0),
    }
    if verdicts := read.get("answer"):
        columns["llm"] = 100 * verdicts["verdict"]
        columns["exact_but_judged_wrong"] = only(1 - verdicts["verdict"], score["em"], 1)
    if verdicts or not is_judged:
        right = verdicts["verdict"] if verdicts else score["em"]
        split = {"len": score["tokens"], "substring": 100 * score["substring"]}
        if "inclusion" in read:
            split["included"] = 100 * read["inclusion"]["included"]
        for name, values in split.items():
            columns |= {f"{name}_correct": only(values, right, 1), f"{name}_incorrect": only(values, right, 0)}
    if rrp := read.get("rrp"):
        columns |= zip(_RRP, reach_redundancy(rrp["until_answer"], rrp["redundant"], rrp["sentences"]), strict=True)
    if rated := read.get("mqi"):
        columns |= {name: 100 * rated[name] for name in PHASE_COLUMNS if name in rated}
        columns |= {"l_obs": rated["level"], "level_per_token": mqi(rated["level"], score["tokens"], 1)}
    return columns


def against_base(measured: Measured, base_measured: Measured) -> dict[str, Statistic]:
    """Base is resampled with the same questions, so its own uncertainty is in these intervals."""
    own, base, found = measured.statistics, base_measured.statistics, {}
    for name in ("em", "f1", "llm"):
        if name in own and name in base:
            draws = aes(own[name].draws, own["len"].draws, base[name].draws, base["len"].draws)
            found[f"aes_{name}"] = Statistic(draws, own[name].n)
    if level := own.get("l_obs"):
        found["mqi"] = Statistic(mqi(level.draws, own["len_valid"].draws, base["len_valid"].draws), level.n)
        found["mqi_per_sample"] = Statistic(own["level_per_token"].draws * base["len_valid"].draws, level.n)
    if measured.rrp_counts:
        judged = ~np.isnan(measured.rrp_counts[0])
        of_length = partial(reach_redundancy, *(counts[judged] for counts in measured.rrp_counts))
        means = measured.bootstrap.means_given(of_length, base["sentences"].draws, judged)
        found |= {f"{name}_la": Statistic(draws, own["rrp"].n) for name, draws in zip(_RRP, means, strict=True)}
    return found
