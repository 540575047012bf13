"""What a stage asks of an engine, and what it gets back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field, NonNegativeInt, PositiveInt

from mbt_stages.settings import Settings

Message = dict[str, str]
Effort = Literal["low", "medium", "high"]
Temperature = Annotated[float, Field(ge=0, le=2)]  # vLLM takes no more
TopP = Annotated[float, Field(gt=0, le=1)]

PROMPT_TOO_LONG, UNREADABLE = "prompt too long", "unreadable verdict"


class Decoding(Settings):
    """How a student samples."""

    max_tokens: PositiveInt = 32768
    """Most new tokens. An output also stops where the context ends."""
    temperature: Temperature = 0.6
    """0 takes the likeliest token."""
    top_p: TopP = 0.95
    """1 turns it off."""
    top_k: NonNegativeInt = 20
    """0 turns it off."""


class Sampling(Decoding):
    reasoning_effort: Effort | None = None


@dataclass(frozen=True)
class Request:
    id: str
    messages: list[Message]
    seed: int
    json_schema: dict[str, Any] | None = None
    """Constrains the final message."""


@dataclass(frozen=True)
class Completion:
    id: str
    reasoning: str = ""
    final: str = ""
    cut_off: bool = False
    """It reached the token cap or the end of the context."""
    prompt_tokens: int = 0
    tokens: int = 0
    """All new tokens: reasoning, final message and end of turn."""
    error: str | None = None
    """Why the request could not be processed."""


class Engine(Protocol):
    def complete(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        """Yields one completion for each request, as they finish. One bad request does not fail the others."""
        ...
