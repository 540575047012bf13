"""What a judge is asked about an output, the form that its reply must have, and the columns that the reply gives."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, Literal

from mbt_stages.answers import extract_answer, is_degenerate
from mbt_stages.files import Row
from mbt_stages.phases import PHASES
from mbt_stages.traces import paragraphs, sentences, trace_and_final

RubricName = Literal["answer", "inclusion", "rrp", "mqi", "segment"]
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


def mqi_rubric(numbers: list[int]) -> Rubric:
    """The judge counts the phases from 1, and each column has its phase's own number."""
    columns = {f"phase{place}": f"phase{number}" for place, number in enumerate(numbers, 1)}
    form = Form({**dict.fromkeys(columns, _YES_OR_NO), "level": range(6)})

    def read(reply: Row) -> Row:
        return {**{column: reply[field] for field, column in columns.items()}, "level": reply["level"]}

    def ask(output: Row) -> Query | Row | str:
        if is_degenerate(output):
            return "degenerate"
        trace, _ = trace_and_final(output)
        return Query({"trace": trace}, form, read) if trace else {**dict.fromkeys(columns.values(), False), "level": 0}

    return Rubric(ask, {**dict.fromkeys(columns.values(), bool), "level": int})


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
    "mqi": mqi_rubric([phase.number for phase in PHASES]),
    "segment": Rubric(_segment, {"starts": list[int], "kinds": list[str]}),
}
