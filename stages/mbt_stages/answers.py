"""Reads a model's output: where its reasoning ends, and what it answered."""

THINK, END_THINK = "<think>", "</think>"
ANSWER, END_ANSWER = "<answer>", "</answer>"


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
