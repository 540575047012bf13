"""Runs requests through the Job's engine with a journal, so that a killed step loses only what was in flight."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated

from pydantic import Field

from mbt_stages.attempt import Attempt
from mbt_stages.engines.interface import PROMPT_TOO_LONG, Completion, Request, Sampling
from mbt_stages.errors import UserError
from mbt_stages.files import append_line, read_lines
from mbt_stages.settings import UNKEYED
from mbt_stages.team import LeftToPeer

FailedShare = Annotated[float, Field(ge=0, le=1), UNKEYED]

PROMPT_TOKENS, OUTPUT_TOKENS = "prompt_tokens", "output_tokens"
_LOG_SECONDS = 10


def _read(journals: Iterable[Path]) -> Iterator[Completion]:
    return (Completion(**row) for row in read_lines(journal for journal in journals if journal.exists()))


def _with_throughput(completions: Iterable[Completion], attempt: Attempt, before: int) -> Iterator[Completion]:
    since, tokens, count = time.monotonic(), 0, before
    for completion in chain(completions, [None]):
        if completion:
            yield completion
            tokens, count = tokens + completion.tokens, count + 1
        if tokens and ((seconds := time.monotonic() - since) > _LOG_SECONDS or not completion):
            attempt.log(count, {"tokens_per_second": tokens / seconds})
            since, tokens = time.monotonic(), 0


def complete(
    attempt: Attempt,
    requests: Iterable[Request],
    ids: Set[str],
    sampling: Sampling,
    known: Mapping[str, Completion] | None = None,
) -> dict[str, Completion]:
    """A completion for each of the requests' ids. Of several replicas, only one that finishes last gets them.

    Those that are `known` are not sent. They are still shared out, since replicas may know different ones.
    """
    team = attempt.team
    folder = team.folder if team else attempt.folder
    journals = [folder / f"completions-{pod}.jsonl" for pod in range(team.size if team else 1)]
    earlier = (path for path in attempt.left_behind("completions-*.jsonl") if path.parent != folder)
    done = {found.id: found for found in _read(earlier) if found.id in ids and not found.error}
    own = {found.id: found for found in _read([journals[attempt.pod]])}  # of the pod that this one replaces
    if done or own:
        print(f"Resuming with {len(done) + len(own)} of {len(ids)} rows done", flush=True)

    def keep(completion: Completion) -> None:
        append_line(journals[attempt.pod], asdict(completion))
        own[completion.id] = completion

    def to_send() -> Iterator[Request]:
        missing = (request for request in requests if request.id not in done)
        for request in team.claimed(missing, len(ids) - len(done)) if team else missing:
            if team and attempt.store.step(attempt.step.key).exists():  # its claims and journals are gone by then
                raise LeftToPeer
            if request.id in own:
                continue
            if known and request.id in known:
                keep(known[request.id])
            else:
                yield request

    if first := next(rest := to_send(), None):  # the engine starts only if there is something to do
        completions = attempt.engine().complete(chain([first], rest), sampling)
        attempt.progress(len(done) + len(own), len(ids), len(done))
        for completion in _with_throughput(completions, attempt, len(done) + len(own)):
            keep(completion)
            attempt.progress(len(done) + len(own), len(ids), len(done))
    peers = _read(journal for pod, journal in enumerate(journals) if pod != attempt.pod)
    done |= own | {found.id: found for found in peers}
    if team and not done.keys() >= ids:
        raise LeftToPeer
    return done


def tokens_used(completions: Iterable[Completion]) -> dict[str, int]:
    counts = [(completion.prompt_tokens, completion.tokens) for completion in completions]
    return {PROMPT_TOKENS: sum(prompt for prompt, _ in counts), OUTPUT_TOKENS: sum(output for _, output in counts)}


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
