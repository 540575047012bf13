"""Chooses the outputs to train on, and makes each a pair of reasoning and final message."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from mbt_stages.answers import ANSWER, END_ANSWER, extract_answer
from mbt_stages.attempt import Attempt, Stage
from mbt_stages.errors import UserError
from mbt_stages.files import Row, write_parquet
from mbt_stages.metrics import Scorer, score
from mbt_stages.settings import Settings
from mbt_stages.store import ROWS
from mbt_stages.work import Summary

_CURES = {
    "cut off": "Raise `max_tokens` of the teacher or of `drafts`.",
    "empty": "The model wrote no final message: raise its `max_tokens`, or lower its `reasoning_effort`.",
    "no answer": "The model does not use the answer tags: choose a stronger one, or change `prompts.student`.",
    "wrong answer": "Use more training questions or a stronger model.",
    "not generated": "See the log of the step that wrote them.",
}


class Select(Settings):
    keep: Literal["all", "exact_match"]
    reasoning: Literal["own", "final"]
    """`own` keeps an output as it is. `final` takes its final message as the reasoning, and adds the gold answer."""
    scorer: Scorer | None = None


def reason_to_drop(output: Row, question: Row, settings: Select) -> str | None:
    if output["error"]:
        return "not generated"
    if output["cut_off"]:  # training on it would teach the model to stop mid-sentence
        return "cut off"
    if not output["final"]:
        return "empty"
    if settings.keep == "exact_match":
        if (prediction := extract_answer(output["final"])) is None:
            return "no answer"
        if not score(prediction, question["answer"], question["aliases"], settings.scorer or "mbt").em:
            return "wrong answer"
    return None


def run(settings: Select, attempt: Attempt) -> Summary:
    import pyarrow as pa

    questions = attempt.by_id("questions", ["answer", "aliases"])
    dropped: Counter[str] = Counter()

    def traces() -> Iterator[Row]:
        for output in attempt.rows("outputs"):
            question = questions[output["id"]]
            if reason := reason_to_drop(output, question, settings):
                dropped[reason] += 1
            elif settings.reasoning == "own":
                yield output
            else:
                yield {**output, "reasoning": output["final"], "final": ANSWER + question["answer"] + END_ANSWER}

    schema = pa.schema(dict.fromkeys(["id", "reasoning", "final"], pa.string()))
    kept = write_parquet(attempt.output / ROWS, traces(), schema)
    if not kept:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in dropped.most_common())
        raise UserError(
            f"The filter kept none of {dropped.total()} traces ({reasons}), so there is nothing to train on. "
            + _CURES[dropped.most_common(1)[0][0]]
        )
    return Summary(rows=kept, dropped=dropped)


STAGE = Stage("select", 1, "plain", Select, run)
