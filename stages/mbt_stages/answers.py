"""Reads a model's output: where its reasoning ends, and what it answered."""

import re
from collections.abc import Mapping
from typing import Any

THINK, END_THINK = "<think>", "</think>"
ANSWER, END_ANSWER = "<answer>", "</answer>"

# How gpt-oss and Gemma 4 mark their reasoning, with special tokens.
_CHANNEL_OPENS = re.compile(r"<\|channel\|>analysis<\|message\|>|<\|channel>(?:thought)?")
_CHANNEL_CLOSES = re.compile(r"(?:<\|start\|>assistant)?<\|channel\|>final.{0,40}?<\|message\|>|<channel\|>")


def with_think_tags(output: str) -> str:
    """Rewrites other families' reasoning channels as `<think>` tags, so that one parser serves all."""
    return _CHANNEL_CLOSES.sub(END_THINK, _CHANNEL_OPENS.sub(THINK, output))


def opens_reasoning(prompt: str) -> bool:
    """Whether a chat template has opened the reasoning on the model's behalf."""
    return prompt.rstrip().endswith(THINK)


def split_reasoning(output: str, opened: bool = False) -> tuple[str, str]:
    """Returns the reasoning and the final message. Reasoning that never closes has no final message."""
    last_opening = output.rfind(THINK)
    end = output.find(END_THINK, max(last_opening, 0))
    if end >= 0:
        reasoning, final = output[:end], output[end + len(END_THINK) :]
    elif opened or last_opening >= 0:
        reasoning, final = output, ""
    else:
        reasoning, final = "", output
    return reasoning.strip().removeprefix(THINK).strip(), final.strip()


def extract_answer(final: str) -> str | None:
    """The text of the last complete pair of answer tags in a final message, unless it is blank."""
    before, closed, _ = final.rpartition(END_ANSWER)
    _, opened, inside = before.rpartition(ANSWER)
    return inside.partition(END_ANSWER)[0].strip() or None if opened and closed else None


def is_degenerate(output: Mapping[str, Any]) -> bool:
    """It hit the token cap, and has no answer."""
    return bool(output.get("cut_off")) and extract_answer(output["final"]) is None
