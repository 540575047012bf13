"""Prompt templates: the built-in ones, and how any of them is filled in."""

from functools import cache
from importlib import resources
from typing import Any, Literal

from jinja2 import StrictUndefined, Template, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mbt_stages.engines.interface import Message
from mbt_stages.errors import UserError
from mbt_stages.files import Row
from mbt_stages.phases import PHASES, Phases
from mbt_stages.settings import Settings

_OF_PHASES = {"phases", "phase_keys", "own_phases"}
_QUESTION = {"question", "passages", "documents", *_OF_PHASES}
_GOLD = {*_QUESTION, "answer", "aliases"}
VARIABLES = {
    "student": _QUESTION,
    "metacognitive": _QUESTION,
    "synthesize": _GOLD,
    "solve": _GOLD,
    "rewrite": {*_GOLD, "draft"},
    "tokenskip": {*_QUESTION, "ratio"},
    "segment": {*_GOLD, "sentences"},
    "judge": {*_GOLD, "prediction"},
    "inclusion": {*_GOLD, "trace"},
    "rrp": {*_GOLD, "paragraphs"},
    "mqi": {*_GOLD, "trace"},
}
"""What each template may use. A student's never sees the gold answer."""
STAND_INS: Row = {
    "solution": "[the teacher's solution]",
    "draft": "[the draft]",
    "prediction": "[the student's answer]",
    "trace": "[the student's reasoning]",
    "paragraphs": ["[its first paragraph]", "[its second paragraph]"],
    "sentences": ["[its first sentence]", "[its second sentence]"],
}
"""For the variables that earlier steps fill."""

_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def built_in(name: str) -> str:
    return resources.files(__name__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")


@cache
def variables_of(template: str) -> frozenset[str]:
    return frozenset(meta.find_undeclared_variables(_JINJA.parse(template)))


def uses_phases(template: str) -> bool:
    return bool(variables_of(template) & _OF_PHASES)


def needs_other_files(template: str) -> bool:
    return bool(list(meta.find_referenced_templates(_JINJA.parse(template))))


@cache
def _compile(template: str) -> Template:
    return _JINJA.from_string(template)


def _documents(passages: list[Row]) -> str:
    titles = (f"(Title: {passage['title']}) " * bool(passage["title"]) for passage in passages)
    return "\n".join(f"Document [{i}] {title}{passages[i]['text']}" for i, title in enumerate(titles))


def _as_lists(phases: Phases) -> list[list[str]]:
    return [[phase.key, phase.name, phase.task] for phase in phases]


class Turn(Settings):
    role: Literal["system", "user", "assistant"]
    template: str


class Conversation(Settings):
    """Everything but the row that decides what a model is sent."""

    turns: list[Turn]
    phases: list[list[str]] | None = None
    """The key, name and task of each, if a turn uses them."""
    ratio: float | None = None
    """TokenSkip's, where it is the same for every row."""

    @classmethod
    def of(cls, *turns: Turn, phases: Phases = PHASES, ratio: float | None = None) -> "Conversation":
        is_used = any(uses_phases(turn.template) for turn in turns)
        return cls(turns=list(turns), phases=_as_lists(phases) if is_used else None, ratio=ratio)

    @property
    def has_blanks(self) -> bool:
        """It uses what an earlier step will write."""
        return any(variables_of(turn.template) & STAND_INS.keys() for turn in self.turns)

    def messages(self, question: Row, **more: Any) -> list[Message]:
        values = {**question, "documents": _documents(question["passages"]), "ratio": self.ratio, **more}
        if self.phases:
            values["phases"] = [(name, task) for _, name, task in self.phases]
            values |= {"phase_keys": [key for key, *_ in self.phases], "own_phases": self.phases != _as_lists(PHASES)}
        try:
            return [
                {"role": turn.role, "content": _compile(turn.template).render(values).strip()} for turn in self.turns
            ]
        except Exception as error:  # a template can raise whatever its expressions do
            raise UserError(f"A prompt template failed on question {question['id']}: {error}. Fix it.") from error
