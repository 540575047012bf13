"""What a judge is asked about an output, the form that its reply must have, and the columns that the reply gives."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, Literal

from mbt_stages.answers import extract_answer, is_degenerate
from mbt_stages.files import Row
from mbt_stages.prompts import PHASES
from mbt_stages.traces import paragraphs, sentences, trace_and_final

RubricName = Literal["answer", "inclusion", "rrp", "mqi", "segment"]
PHASE_COLUMNS = [f"phase{number}" for number in range(1, len(PHASES) + 1)]
PROGRESSIVE = "progressive"

_STEP_KINDS = (PROGRESSIVE, "verification", "multi_method", "error_correction")
_PARAGRAPH_KINDS = ("progress", "verification", "redundant")
_YES_OR_NO = (True, False)


def prompt_name(rubric: RubricName) -> str:
    return "judge" if rubric == "answer" else rubric


@cache
def _one_of(choices: Sequence[Any]) -> Row:
    return {"type": {str: "string", int: "integer", bool: "boolean"}[type(choices[0])], "enum": list(choices)}


class Form:
    """A JSON object whose every field is one of a few choices."""

    def __init__(self, choices: Mapping[str, Sequence[Any]]) -> None:
        self._fields = {name: _one_of(own) for name, own in choices.items()}
        self.schema = {
            "type": "object",
            "properties": self._fields,
            "required": list(choices),
            "additionalProperties": False,
        }

    def parse(self, text: str) -> Row | None:
        try:
            reply: Row = json.loads(text)
            return reply if all(reply[name] in field["enum"] for name, field in self._fields.items()) else None
        except (ValueError, KeyError, TypeError):
            return None


@dataclass(frozen=True)
class Query:
    variables: Row
    """For the prompt."""
    form: Form
    read: Callable[[Row], Row]


@dataclass(frozen=True)
class Rubric:
    ask: Callable[[Row], Query | Row | str]
    """For an output: a query, or the columns where no judge is needed, or why it is left out."""
    columns: dict[str, type]


# Is the answer correct?

_ANSWER_FORM = Form({"verdict": ("correct", "incorrect", "not_attempted")})


def _answer(output: Row) -> Query | Row:
    if (prediction := extract_answer(output["final"])) is None:
        return {"verdict": "incorrect"}
    return Query({"prediction": prediction}, _ANSWER_FORM, dict)


# Did the trace reach the answer at any point? (Appendix D)

_INCLUSION_FORM = Form({"included": _YES_OR_NO})


def _inclusion(output: Row) -> Query | Row:
    trace, _ = trace_and_final(output)
    return Query({"trace": trace}, _INCLUSION_FORM, dict) if trace else {"included": False}


# The Reach-Redundancy Profile (Appendix H.3.1)


@cache
def _rrp_form(count: int) -> Form:
    """A field for each paragraph, so that none can be skipped and the judge has its number before it."""
    labels = {f"p{number}": _PARAGRAPH_KINDS for number in range(1, count + 1)}
    return Form({**labels, "reached": range(count + 1)})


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

_MQI_FORM = Form({**dict.fromkeys(PHASE_COLUMNS, _YES_OR_NO), "level": range(6)})


def _mqi(output: Row) -> Query | Row | str:
    if is_degenerate(output):
        return "degenerate"
    trace, _ = trace_and_final(output)
    return Query({"trace": trace}, _MQI_FORM, dict) if trace else {**dict.fromkeys(PHASE_COLUMNS, False), "level": 0}


# LIMOPro's steps. The teacher labels sentences and copies none, so a step is always the trace's own text.


@cache
def _segment_form(count: int) -> Form:
    return Form({"s1": _STEP_KINDS, **{f"s{n}": (*_STEP_KINDS, "continues") for n in range(2, count + 1)}})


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
