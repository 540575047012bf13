"""Reads a spec's own prompts, and tries each on a made-up row."""

from pathlib import Path

from jinja2 import TemplateSyntaxError

from mbt_runner.spec.layers import read_text
from mbt_runner.spec.problems import Location, SpecError
from mbt_stages import prompts
from mbt_stages.errors import UserError, suggest

_PASSAGES = [{"title": "A title", "text": "A passage."}] * 100
_ROW = {"id": "", "question": "A question?", "answer": "1", "aliases": ["one"], "passages": _PASSAGES}
_NEEDED = {
    **dict.fromkeys(("student", "synthesize", "solve"), "question"),
    **dict.fromkeys(("inclusion", "mqi"), "trace"),
    "rewrite": "draft",
    "tokenskip": "ratio",
    "segment": "sentences",
    "judge": "prediction",
    "rrp": "paragraphs",
}


def _fault(name: str, text: str) -> str:
    used = prompts.variables_of(text)
    if prompts.needs_other_files(text):
        return "includes another template. Copy that one's text into it."
    if unknown := sorted(used - prompts.VARIABLES[name]):
        hint = suggest(unknown[0], sorted(prompts.VARIABLES[name]))
        return f"uses `{unknown[0]}`, which this prompt is not given. {hint}"
    if (needed := _NEEDED.get(name)) and needed not in used:
        return f"never shows `{needed}`. Write it as {{{{ {needed} }}}}."
    try:
        prompts.Conversation.of(prompts.Turn(role="user", template=text), ratio=0.5).messages(_ROW, **prompts.STAND_INS)
    except UserError as error:
        hint = " A passage has `title` and `text`." * ("'dict object'" in str(error))
        return f"fails on a sample row: {error.__cause__}.{hint}"
    return ""


def template(name: str, path: str | None, where: Location) -> str:
    if path is None:
        return prompts.built_in(name)
    try:
        fault = _fault(name, text := read_text(Path(path)))
    except UserError as error:
        raise SpecError(where, str(error)) from error
    except TemplateSyntaxError as error:
        raise SpecError(where, f"{path}:{error.lineno}: {error.message}") from error
    except RecursionError as error:
        raise SpecError(where, f"{path} is nested too deeply. Simplify it.") from error
    if fault:
        raise SpecError(where, f"{path} {fault}")
    return text
