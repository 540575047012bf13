"""What a judge is asked about an output, the form that its reply must have, and the columns that the reply gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

from mbt_stages.answers import extract_answer, is_degenerate
from mbt_stages.files import Row
from mbt_stages.prompts import PHASES
from mbt_stages.traces import paragraphs, sentences, trace_and_final

RubricName = Literal["answer", "inclusion", "rrp", "mqi", "segment"]
PHASE_COLUMNS = [f"phase{number}" for number in range(1, len(PHASES) + 1)]
PROGRESSIVE = "progressive"

_StepKind = Literal["progressive", "verification", "multi_method", "error_correction"]
_ParagraphKind = Literal["progress", "verification", "redundant"]


@dataclass(frozen=True)
class Query:
    variables: Row
    """For the prompt."""
    form: type[BaseModel]
    read: Callable[[Row], Row]


@dataclass(frozen=True)
class Rubric:
    ask: Callable[[Row], Query | Row | str]
    """For an output: a query, or the columns where no judge is needed, or why it is left out."""
    columns: dict[str, type]


def _form(fields: dict[str, Any]) -> type[BaseModel]:
    return create_model("Reply", __config__=ConfigDict(extra="forbid", strict=True), **fields)


# Is the answer correct?

_ANSWER_FORM = _form({"verdict": Literal["correct", "incorrect", "not_attempted"]})


def _answer(output: Row) -> Query | Row:
    if (prediction := extract_answer(output["final"])) is None:
        return {"verdict": "incorrect"}
    return Query({"prediction": prediction}, _ANSWER_FORM, dict)


# Did the trace reach the answer at any point? (Appendix D)

_INCLUSION_FORM = _form({"included": bool})


def _inclusion(output: Row) -> Query | Row:
    trace, _ = trace_and_final(output)
    return Query({"trace": trace}, _INCLUSION_FORM, dict) if trace else {"included": False}


# The Reach-Redundancy Profile (Appendix H.3.1)


@cache
def _rrp_form(count: int) -> type[BaseModel]:
    """A field for each paragraph, so that none can be skipped and the judge has its number before it."""
    labels = {f"p{number}": _ParagraphKind for number in range(1, count + 1)}
    return _form({**labels, "reached": Annotated[int, Field(ge=0, le=count)]})


def _rrp(output: Row) -> Query | str:
    if is_degenerate(output):
        return "degenerate"
    if not (parts := paragraphs(trace_and_final(output)[0])):
        return "no reasoning"

    def read(reply: Row) -> Row:
        sizes = [len(sentences(part)) for part in parts]
        return {
            "sentences": sum(sizes),
            "until_answer": sum(sizes[: reply["reached"] or len(sizes)]),
            "redundant": sum(size for number, size in enumerate(sizes, 1) if reply[f"p{number}"] == "redundant"),
        }

    return Query({"paragraphs": parts}, _rrp_form(len(parts)), read)


# The Metacognitive Quality Index (Appendix H.3.2)

_MQI_FORM = _form({**dict.fromkeys(PHASE_COLUMNS, bool), "level": Annotated[int, Field(ge=0, le=5)]})


def _mqi(output: Row) -> Query | Row | str:
    if is_degenerate(output):
        return "degenerate"
    trace, _ = trace_and_final(output)
    return Query({"trace": trace}, _MQI_FORM, dict) if trace else {**dict.fromkeys(PHASE_COLUMNS, False), "level": 0}


# LIMOPro's steps. The teacher labels sentences and copies none, so a step is always the trace's own text.


@cache
def _segment_form(count: int) -> type[BaseModel]:
    return _form({"s1": _StepKind, **{f"s{n}": Literal[_StepKind, "continues"] for n in range(2, count + 1)}})


def _segment(output: Row) -> Query | Row:
    if not (parts := sentences(trace_and_final(output)[0])):
        return {"starts": [], "kinds": []}

    def read(reply: Row) -> Row:
        labels = [reply[f"s{number}"] for number in range(1, len(parts) + 1)]
        starts = zip(accumulate(map(len, parts), initial=0), labels, strict=False)
        steps = {start: kind for start, kind in starts if kind != "continues"}
        return {"starts": list(steps), "kinds": list(steps.values())}

    return Query({"sentences": [part.strip() for part in parts]}, _segment_form(len(parts)), read)


RUBRICS: dict[RubricName, Rubric] = {
    "answer": Rubric(_answer, {"verdict": str}),
    "inclusion": Rubric(_inclusion, {"included": bool}),
    "rrp": Rubric(_rrp, {"sentences": int, "until_answer": int, "redundant": int}),
    "mqi": Rubric(_mqi, {**dict.fromkeys(PHASE_COLUMNS, bool), "level": int}),
    "segment": Rubric(_segment, {"starts": list[int], "kinds": list[str]}),
}
