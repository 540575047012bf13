"""Has a model write one output for each question: an evaluation, a draft, or a teacher's trace."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean

from mbt_stages.attempt import Attempt, Stage
from mbt_stages.completing import FailedShare, complete, count_failures, tokens_used
from mbt_stages.engines.interface import Completion, Request, Sampling
from mbt_stages.files import Row, schema_of, write_parquet
from mbt_stages.prompts import Conversation
from mbt_stages.samples import write_samples
from mbt_stages.settings import Settings, row_seed
from mbt_stages.store import ROWS
from mbt_stages.traces import without_answer
from mbt_stages.work import Summary


class Generate(Settings):
    conversation: Conversation
    sampling: Sampling
    seed: int
    max_failed_share: FailedShare


def _solution(output: Row) -> str:
    """The teacher's message without its reasoning, unless that message is only an answer."""
    final: str = output["final"]
    return f"{output['reasoning']}\n\n{final}".strip() if final and not without_answer(final) else final


def _earlier_outputs(attempt: Attempt) -> dict[str, dict[str, str]]:
    """Text from earlier steps, by template variable and question id."""
    found = {}
    if "solution" in attempt.step.inputs:
        found["solution"] = {row["id"]: _solution(row) for row in attempt.rows("solution")}
    if "draft" in attempt.step.inputs:  # all that the student wrote
        found["draft"] = {row["id"]: f"{row['reasoning']}\n\n{row['final']}".strip() for row in attempt.rows("draft")}
    return found


def run(settings: Generate, attempt: Attempt) -> Summary:
    earlier = _earlier_outputs(attempt)
    ids = [row["id"] for row in attempt.rows("questions", ["id"])]
    for role in attempt.step.inputs.keys() - {"questions"}:  # a filter may have left only some
        kept = {row["id"] for row in attempt.rows(role, ["id"])}
        ids = [i for i in ids if i in kept]
    lacking = {i: Completion(i, error=f"no {name}") for name, texts in earlier.items() for i in ids if not texts[i]}
    asked = set(ids) - lacking.keys()

    def requests() -> Iterator[Request]:
        for question in attempt.rows("questions"):
            if (i := question["id"]) in asked:
                messages = settings.conversation.messages(
                    question, **{name: texts[i] for name, texts in earlier.items()}
                )
                yield Request(i, messages, row_seed(settings.seed, i))

    done = complete(attempt, requests(), asked, settings.sampling) | lacking
    # A draft that looped to its cap may not fit the teacher's context. That is no sign that this step is broken.
    drafts = attempt.rows("draft", ["id", "cut_off"]) if "draft" in earlier else ()
    excused = {row["id"] for row in drafts if row["cut_off"]}
    count_failures((None if i in excused else done[i].error for i in ids), settings.max_failed_share)
    failed = Counter(completion.error for completion in done.values() if completion.error)

    columns = {"id": str, "reasoning": str, "final": str, "cut_off": bool, "prompt_tokens": int, "tokens": int}
    schema = schema_of({**columns, "error": str})
    write_parquet(attempt.output / ROWS, (asdict(done[i]) for i in ids), schema)
    write_samples(
        attempt,
        (
            {"Prompt": r.messages[-1]["content"], "Reasoning": done[r.id].reasoning, "Reply": done[r.id].final}
            for r in requests()
        ),
    )
    written = [completion for completion in done.values() if not completion.error]
    metrics = {"cut_off": sum(c.cut_off for c in written), "mean_tokens": fmean([c.tokens for c in written] or [0])}
    return Summary(rows=len(written), dropped=failed, metrics=metrics | tokens_used(done.values()))


STAGE = Stage("generate", 1, "inference", Generate, run)
