"""The columns that a table can have."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from mbt_stages.phases import PHASE_COLUMNS
from mbt_stages.rubrics import RubricName

HIGHER, LOWER, NEITHER = 1, -1, 0


@dataclass(frozen=True)
class Metric:
    title: str
    family: Literal["accuracy", "length", "rrp", "mqi", "inclusion", "own"]
    decimals: int
    better: int
    rubric: RubricName | None = None
    """What a judge must be asked for it."""
    splits: bool = False
    """It is of right or of wrong answers only: by the judge's verdict, or by EM in a spec with no judge."""
    against_base: bool = False


METRICS = {
    "em": Metric("EM", "accuracy", 2, HIGHER),
    "f1": Metric("F1", "accuracy", 2, HIGHER),
    "llm": Metric("LLM", "accuracy", 2, HIGHER, "answer"),
    "no_answer": Metric("No answer", "accuracy", 2, NEITHER),
    "aes_em": Metric("AES EM", "accuracy", 2, HIGHER, against_base=True),
    "aes_f1": Metric("AES F1", "accuracy", 2, HIGHER, against_base=True),
    "aes_llm": Metric("AES LLM", "accuracy", 2, HIGHER, "answer", against_base=True),
    "degen": Metric("Degen", "length", 0, LOWER),
    "len": Metric("Len", "length", 0, LOWER),
    "len_correct": Metric("Len correct", "length", 0, LOWER, splits=True),
    "len_incorrect": Metric("Len incorrect", "length", 0, LOWER, splits=True),
    "len_valid": Metric("Len valid", "length", 0, LOWER),
    "arrival": Metric("Arrival", "rrp", 3, LOWER, "rrp"),
    "redundancy": Metric("Redundancy", "rrp", 3, LOWER, "rrp"),
    "rrp": Metric("RRP", "rrp", 3, HIGHER, "rrp"),
    "arrival_la": Metric("Arrival LA", "rrp", 3, LOWER, "rrp", against_base=True),
    "redundancy_la": Metric("Redundancy LA", "rrp", 3, LOWER, "rrp", against_base=True),
    "rrp_la": Metric("RRP LA", "rrp", 3, HIGHER, "rrp", against_base=True),
    "l_obs": Metric("L obs", "mqi", 2, HIGHER, "mqi"),
    "mqi": Metric("MQI", "mqi", 2, HIGHER, "mqi", against_base=True),
    "mqi_per_sample": Metric("MQI per sample", "mqi", 2, HIGHER, "mqi", against_base=True),
    **{name: Metric(f"P{number}%", "mqi", 1, HIGHER, "mqi") for number, name in enumerate(PHASE_COLUMNS, 1)},
    "substring_correct": Metric("Substring, correct", "inclusion", 2, NEITHER, splits=True),
    "substring_incorrect": Metric("Substring, incorrect", "inclusion", 2, NEITHER, splits=True),
    "included_correct": Metric("Judged, correct", "inclusion", 2, NEITHER, "inclusion", splits=True),
    "included_incorrect": Metric("Judged, incorrect", "inclusion", 2, NEITHER, "inclusion", splits=True),
}


def rubrics_for(metrics: Iterable[str], has_judge: bool) -> list[RubricName]:
    chosen = [METRICS[name] for name in metrics if name in METRICS]
    wanted = {metric.rubric for metric in chosen if metric.rubric}
    if has_judge and any(metric.splits for metric in chosen):
        wanted.add("answer")
    return sorted(wanted)
