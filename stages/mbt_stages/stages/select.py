"""Checks outputs and chooses those to train on, each as a pair of reasoning and final message."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Literal

from mbt_stages.answers import ANSWER, END_ANSWER, extract_answer
from mbt_stages.attempt import Attempt, Stage
from mbt_stages.errors import UserError
from mbt_stages.files import Row, read_parquet, schema_of, write_parquet
from mbt_stages.leaks import find_leak
from mbt_stages.metrics import Scorer, score
from mbt_stages.samples import write_samples
from mbt_stages.settings import Settings
from mbt_stages.store import ROWS
from mbt_stages.traces import trace_and_final, without_answer
from mbt_stages.work import Summary

_LEAKS_SHOWN = 50
_LEAK = "mentions the given answer or the draft"
_CURES = {
    "cut off": "Raise `max_tokens` of the teacher or of `drafts`.",
    "empty": "The model wrote no final message: raise its `max_tokens`, or lower its `reasoning_effort`.",
    "no answer": "The model does not use the answer tags: choose a stronger one, or change `prompts.student`.",
    "wrong answer": "Use more training questions or a stronger model.",
    "right answer": "Use more training questions, or harder ones.",
    "not generated": "See the log of the step that wrote them.",
    _LEAK: "Change the teacher's prompt, or turn `drop_leaks` off.",
}


class Select(Settings):
    keep: Literal["all", "exact_match", "wrong"]
    reasoning: Literal["own", "draft", "final"]
    """`own` keeps an output as it is, and `draft` an unfinished one too, since it will be rewritten.

    `final` takes its final message as the reasoning, and adds the gold answer.
    """
    scorer: Scorer | None = None
    drop_leaks: bool | None = None
    or_reasoning: bool | None = None
    """A tuned student thinks and then only answers, whatever it is asked. Its thinking then stands for its message."""


def reason_to_drop(output: Row, question: Row, settings: Select) -> str | None:
    if output["error"]:
        return "not generated"
    if settings.reasoning == "draft":
        text = output["reasoning"] + output["final"]
    elif output["cut_off"]:  # training on it would teach the model to stop mid-sentence
        return "cut off"
    else:
        text = without_answer(output["final"]) if settings.reasoning == "final" else output["final"]
    if not text:
        return "empty"
    if settings.keep == "all":
        return None
    prediction = extract_answer(output["final"])
    is_right = score(prediction, question["answer"], question["aliases"], settings.scorer or "mbt").em
    if settings.keep == "wrong":
        return "right answer" if is_right else None
    return None if is_right else "no answer" if prediction is None else "wrong answer"


def _warning(leaks: list[str], bare: int, kept: int) -> str:
    """What is doubtful about the rows that were kept."""
    if leaks:
        return (
            f"kept {len(leaks)} of {kept} traces that seem to mention the given answer or the draft, "
            f'as in "{leaks[0]}". `drop_leaks: true` drops them'
        )
    return f"kept {bare} of {kept} outputs that have an answer and no reasoning" if bare else ""


def run(settings: Select, attempt: Attempt) -> Summary:
    dropped: Counter[str] = Counter()
    leaks: list[str] = []
    bare = 0

    def traces() -> Iterator[Row]:
        nonlocal bare
        for question, output in attempt.with_questions("outputs"):
            if settings.or_reasoning and not without_answer(output["final"]):
                output["final"] = output["reasoning"]
            if reason := reason_to_drop(output, question, settings):
                dropped[reason] += 1
            elif settings.reasoning != "final":
                bare += settings.reasoning == "own" and not trace_and_final(output)[0]
                yield output
            else:
                if leak := find_leak(output["final"], question):
                    leaks.append(leak)
                if leak and settings.drop_leaks:
                    dropped[_LEAK] += 1
                else:
                    reasoning, final = without_answer(output["final"]), ANSWER + question["answer"] + END_ANSWER
                    yield output | {"reasoning": reasoning, "final": final, "leak": leak, "tokens": None}

    path = attempt.output / ROWS
    columns = {**dict.fromkeys(["id", "reasoning", "final", "leak"], str), "cut_off": bool, "tokens": int}
    kept = write_parquet(path, traces(), schema_of(columns))
    if not kept:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in dropped.most_common())
        raise UserError(
            f"The filter kept none of {dropped.total()} traces ({reasons}), so there is nothing to train on. "
            + _CURES[dropped.most_common(1)[0][0]]
        )
    suspects = [{"Seem to mention the given answer or the draft": "\n".join(leaks[:_LEAKS_SHOWN])}] if leaks else []
    usual = ({"Trace": row["reasoning"], "Reply": row["final"]} for row in read_parquet(path))
    write_samples(attempt, chain(suspects, usual))
    warning = _warning([] if settings.drop_leaks else leaks, bare, kept)
    return Summary(rows=kept, dropped=dropped, metrics={"leaks": len(leaks)}, warning=warning)


STAGE = Stage("select", 3, "plain", Select, run)
