"""A few traces and verdicts of an experiment, for a person to read before a long run."""

from collections.abc import Iterator
from itertools import islice

from pydantic import BaseModel

from mbt_runner.experiment import Experiment
from mbt_stages.answers import extract_answer
from mbt_stages.files import Row
from mbt_stages.store import Store
from mbt_stages.traces import trace_and_final
from mbt_stages.work import Step

_CHARACTERS = 700
_VERDICTS = 3


class Example(BaseModel):
    step: str
    fields: dict[str, str]


def _short(text: str) -> str:
    """Its start and its end, since a trace goes wrong at either."""
    half = _CHARACTERS // 2
    if len(text) > _CHARACTERS + 50:
        text = f"{text[:half]} [... {len(text) - _CHARACTERS} characters ...] {text[-half:]}"
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


def _example(store: Store, step: Step, identifier: str, fields: dict[str, str]) -> Example:
    questions = store.rows(step.inputs["questions"], ["id", "question", "answer"])
    question = next(row for row in questions if row["id"] == identifier)
    shown = {"Question": question["question"], "Gold": question["answer"], **fields}
    return Example(step=step.name, fields={name: _short(text) for name, text in shown.items()})


def _verdicts(store: Store, steps: list[Step]) -> Iterator[Example]:
    """Replies that differ, so a judge that says one thing to everything shows only one."""
    seen = set()
    for step in steps:
        outputs: dict[str, Row] = {row["id"]: row for row in store.rows(step.inputs["outputs"])}
        for row in store.rows(step.key):
            if (reply := row["error"] or row["reply"]) and reply not in seen:
                seen.add(reply)
                output = outputs[row["id"]]
                if step.settings["rubric"] == "answer":
                    judged = {"Answer": extract_answer(output["final"]) or ""}
                else:
                    judged = {"Trace": trace_and_final(output)[0]}
                yield _example(store, step, row["id"], {**judged, "Verdict": reply})


def examples(store: Store, experiment: Experiment) -> list[Example]:
    """One of each set of training traces, and a few verdicts by each rubric."""
    finished, steps = store.finished(), experiment.wanted_steps()
    trained_on = {step.inputs.get("traces") for step in steps if step.kind == "training"}
    found, judges = [], dict[str, list[Step]]()
    for step in (step for step in steps if step.key in finished):
        if step.key in trained_on:
            for row in islice(store.rows(step.key), 1):
                found.append(_example(store, step, row["id"], {"Trace": row["reasoning"], "Reply": row["final"]}))
        elif rubric := step.settings.get("rubric"):
            judges.setdefault(rubric, []).append(step)
    return found + [example for own in judges.values() for example in islice(_verdicts(store, own), _VERDICTS)]
