"""Reads a reply of OpenAI's chat API, streamed or whole."""

import json
from dataclasses import dataclass, field
from typing import Any

_BROKEN = ("error", "abort", "insufficient_system_resource")


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    finish: str = ""
    is_refusal: bool = False
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def tokens(self) -> tuple[int, int] | None:
        """Of the prompt and of the output. Some servers count reasoning only in the total."""
        prompt, output, total = (self.usage.get(f"{name}_tokens") for name in ("prompt", "completion", "total"))
        if prompt is None or (output is None and total is None):
            return None
        return prompt, max(output or 0, (total or 0) - prompt)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""


def _read(body: str) -> Reply | None:
    is_whole = body.lstrip().startswith("{")
    events = [body] if is_whole else [line[5:] for line in body.split("\n") if line.startswith("data:")]
    reply, content, reasoning = Reply(), [], []
    for event in map(json.loads, (event for event in events if event.strip() != "[DONE]")):
        reply.usage = event.get("usage") or reply.usage
        for choice in event.get("choices") or ():
            message = choice.get("message") or choice.get("delta") or {}
            content.append(_text(message.get("content")))
            reasoning.append(_text(message.get("reasoning") or message.get("reasoning_content")))
            reply.finish = choice.get("finish_reason") or reply.finish
            reply.is_refusal |= bool(message.get("refusal")) or reply.finish.startswith("content_filter")
    reply.content, reply.reasoning = "".join(content), "".join(reasoning)
    has_ended = reply.finish or (is_whole and reply.content)
    return reply if has_ended and reply.finish not in _BROKEN else None


def read_reply(body: str) -> Reply | None:
    """None for one that is broken, or that the server did not finish."""
    try:
        return _read(body)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
