"""Prompt templates: the built-in ones, and how any of them is filled in."""

from functools import cache
from importlib import resources
from typing import Any, Literal

from jinja2 import StrictUndefined, Template, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mbt_stages.engines.interface import Message
from mbt_stages.errors import UserError
from mbt_stages.files import Row
from mbt_stages.settings import Settings

PHASES = {
    "Understanding and filtering": "restate what is asked, and set aside the documents that do not bear on it",
    "Planning": "break the question into smaller ones, and decide the order in which to answer them",
    "Execution and monitoring": "work through the plan, and ask after each step whether the documents support it",
    "Self-correction": "look for a slip or an unsupported assumption, and if there is one, name it and repair it",
    "Verification": "test the conclusion against the other candidates and against every condition in the question",
}

_QUESTION = {"question", "passages", "documents", "phases"}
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
LATER = {"solution", *(name for names in VARIABLES.values() for name in names)} - _GOLD - {"ratio"}
"""The variables that earlier steps fill."""

_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def built_in(name: str) -> str:
    return resources.files(__name__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")


@cache
def variables_of(template: str) -> frozenset[str]:
    return frozenset(meta.find_undeclared_variables(_JINJA.parse(template)))


def needs_other_files(template: str) -> bool:
    return bool(list(meta.find_referenced_templates(_JINJA.parse(template))))


@cache
def _compile(template: str) -> Template:
    return _JINJA.from_string(template)


def _documents(passages: list[Row]) -> str:
    return "\n".join(f"Document [{i}] (Title: {p['title']}) {p['text']}" for i, p in enumerate(passages))


class Turn(Settings):
    role: Literal["system", "user", "assistant"]
    template: str


class Conversation(Settings):
    """Everything but the row that decides what a model is sent."""

    turns: list[Turn]
    phases: list[list[str]] | None = None
    ratio: float | None = None
    """TokenSkip's, where it is the same for every row."""

    @classmethod
    def of(cls, *turns: Turn, ratio: float | None = None) -> "Conversation":
        uses_phases = any("phases" in variables_of(turn.template) for turn in turns)
        phases = [list(phase) for phase in PHASES.items()] if uses_phases else None
        return cls(turns=list(turns), phases=phases, ratio=ratio)

    def messages(self, question: Row, **more: Any) -> list[Message]:
        values = {**question, "documents": _documents(question["passages"]), "phases": self.phases, "ratio": self.ratio}
        values |= more
        try:
            return [
                {"role": turn.role, "content": _compile(turn.template).render(values).strip()} for turn in self.turns
            ]
        except Exception as error:  # a template can raise whatever its expressions do
            raise UserError(f"A prompt template failed on question {question['id']}: {error}. Fix it.") from error
