"""Shortens traces: by tokens for TokenSkip, or by steps for LIMOPro (Appendix F.3)."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated

from pydantic import Field

from mbt_stages.attempt import Attempt, Stage
from mbt_stages.completing import FailedShare, count_failures
from mbt_stages.files import Row, append_line, read_lines, schema_of, write_parquet
from mbt_stages.prompts import Conversation
from mbt_stages.samples import write_samples
from mbt_stages.settings import Settings
from mbt_stages.store import ROWS
from mbt_stages.traces import trace_and_final
from mbt_stages.work import Summary

Fraction = Annotated[float, Field(gt=0, le=1)]
_JOURNAL = "pruned.jsonl"
_WINDOW = 256


class Tokens(Settings):
    ratios: list[Fraction]
    seed: int


class Steps(Settings):
    drop: Fraction
    conversation: Conversation


class Prune(Settings):
    by: Tokens | Steps
    max_failed_share: FailedShare


def _traces(attempt: Attempt) -> Iterator[Row]:
    """Each trace with its place, its question and, for LIMOPro, the teacher's steps."""
    steps = attempt.rows("steps", ["starts", "kinds", "error"]) if "steps" in attempt.step.inputs else None
    for place, (question, output) in enumerate(attempt.with_questions("traces")):
        trace, final = trace_and_final(output)
        yield {"place": place, "question": question, "trace": trace, "final": final, **(next(steps) if steps else {})}


def run(settings: Prune, attempt: Attempt) -> Summary:
    from mbt_stages.pruning.limopro import LimoPro
    from mbt_stages.pruning.tokenskip import TokenSkip

    pruner = TokenSkip(settings.by, attempt) if isinstance(settings.by, Tokens) else LimoPro(settings.by, attempt)
    done = {row["place"]: row for row in read_lines(attempt.left_behind(_JOURNAL))}
    total = attempt.count("traces")
    attempt.progress(len(done), total)
    missing = (trace for trace in _traces(attempt) if trace["place"] not in done)
    while window := list(islice(missing, _WINDOW)):
        for trace, pruned in zip(window, pruner.prune(window), strict=True):
            row = {"place": trace["place"], "id": trace["question"]["id"], "final": trace["final"], **pruned}
            append_line(attempt.folder / _JOURNAL, done.setdefault(trace["place"], row))
            attempt.progress(len(done), total)
    failed = count_failures((row.get("error") for row in done.values()), settings.max_failed_share)

    kept = [done[place] for place in range(total) if "error" not in done[place]]
    schema = schema_of({"id": str, "reasoning": str, "final": str, **pruner.columns})
    write_parquet(attempt.output / ROWS, kept, schema)

    def pairs() -> Iterator[dict[str, str]]:
        for place, output in enumerate(attempt.rows("traces")):
            if "error" not in (row := done[place]):
                yield {"Before": trace_and_final(output)[0], "After": row["reasoning"]}

    write_samples(attempt, pairs())
    before = sum(len(pair["Before"]) for pair in pairs())
    share = sum(len(row["reasoning"]) for row in kept) / before if before else 1
    return Summary(rows=len(kept), dropped=failed, metrics={"characters_kept": share})


STAGE = Stage("prune", 1, "pruning", Prune, run)
