"""Runs requests through the Job's engine with a journal, so that a killed step loses only what was in flight."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain
from typing import Annotated

from pydantic import Field

from mbt_stages.attempt import Attempt
from mbt_stages.engines.interface import PROMPT_TOO_LONG, Completion, Request, Sampling
from mbt_stages.errors import UserError
from mbt_stages.files import append_line, read_lines
from mbt_stages.settings import UNKEYED

FailedShare = Annotated[float, Field(ge=0, le=1), UNKEYED]

_JOURNAL = "completions.jsonl"
_LOG_SECONDS = 10


def complete(attempt: Attempt, requests: Iterable[Request], total: int, sampling: Sampling) -> dict[str, Completion]:
    """Completions by request id. The engine starts only if earlier attempts left something to do."""
    done = {row["id"]: Completion(**row) for row in read_lines(attempt.left_behind(_JOURNAL)) if not row["error"]}
    if done:
        print(f"Resuming with {len(done)} of {total} rows done", flush=True)
    missing = (request for request in requests if request.id not in done)
    if (first := next(missing, None)) is None:
        return done
    engine = attempt.engine()
    attempt.progress(len(done), total)
    since, tokens = time.monotonic(), 0
    for completion in engine.complete(chain([first], missing), sampling):
        append_line(attempt.folder / _JOURNAL, asdict(completion))
        done[completion.id] = completion
        attempt.progress(len(done), total)
        tokens += completion.tokens
        if (seconds := time.monotonic() - since) > _LOG_SECONDS or len(done) == total:
            attempt.log(len(done), {"tokens_per_second": tokens / seconds})
            since, tokens = time.monotonic(), 0
    return done


def count_failures(errors: Iterable[str | None], allowed: float, example: str = "") -> dict[str, int]:
    """Counts the rows that could not be processed, by reason. Too many of them fail the step."""
    counts = Counter(errors)
    total, failed = counts.total(), {reason: count for reason, count in counts.items() if reason}
    if sum(failed.values()) > allowed * total:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in failed.items())
        cure = "Raise the model's `context`" if PROMPT_TOO_LONG in reasons else "Check `max_tokens` and the step's log"
        raise UserError(
            f"{sum(failed.values())} of {total} rows could not be processed ({reasons}).{example} "
            f"{cure}, or raise `max_failed_share` (now {allowed:g}) to go on without them."
        )
    return failed
