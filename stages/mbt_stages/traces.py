"""Reads a trace: which part of an output it is, and its paragraphs and sentences."""

import re
from itertools import pairwise

from mbt_stages.answers import ANSWER
from mbt_stages.files import Row

_FRAME = re.compile(r"</?think>|<answer>(?:(?!<answer>).)*</answer>\W*\Z", re.DOTALL)
_BLANK_LINE = re.compile(r"\n\s*\n")
_SENTENCE_END = re.compile(r"""[.!?]["'\u201d\u2019)\]*]*\s+(?=[^\sa-z])|[\u3002\uff01\uff1f]\s*(?=\S)|\n\s*(?=\S)""")
_NO_END = re.compile(r"(?:\b(?:[A-Z]|Mrs?|Ms|Dr|St|Jr|Sr|Mt|No|vs|e\.g|i\.e)|(?:^|\n) *\d{1,2})\.\Z")
"""An initial, an abbreviation, or the number of an item in a list."""


def trace_and_final(output: Row) -> tuple[str, str]:
    """A model that opens no `<think>` block reasons in the open, so its trace is all that precedes its answer."""
    if output["reasoning"]:
        return output["reasoning"], output["final"]
    before, tag, after = output["final"].rpartition(ANSWER)
    return (before.strip(), tag + after) if tag else (after, "")


def without_answer(message: str) -> str:
    """A finished trace, less a closing answer and any think tags. The SFT frame adds its own."""
    return _FRAME.sub("", message).strip()


def paragraphs(trace: str) -> list[str]:
    return [text for part in _BLANK_LINE.split(trace) if (text := part.strip())]


def sentences(text: str) -> list[str]:
    """Each keeps the space that follows it, so joining them gives the text back. A line's end also ends one."""
    text = text.strip()
    ends = [
        end.end()
        for end in _SENTENCE_END.finditer(text)
        if "\n" in end[0] or not _NO_END.search(text, max(end.start() - 8, 0), end.start() + 1)
    ]
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])] if text else []
