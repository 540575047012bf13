"""A few drafts beside the teacher's rewrites of them, of those that were kept."""

from itertools import islice
from typing import NamedTuple

from mbt_runner.experiment import CellRecord, Experiment
from mbt_runner.report.html.outputs import rows_of
from mbt_stages.answers import extract_answer
from mbt_stages.metrics import score
from mbt_stages.store import Store
from mbt_stages.traces import paragraphs

_STEPS, _LOOKED_AT, _EACH_KIND, _CHARACTERS = 12, 200, 2, 12_000


class Pair(NamedTuple):
    question: str
    answer: str
    was_right: bool
    draft: list[str]
    rewrite: list[str]


def _short(text: str) -> list[str]:
    rest = len(text) - _CHARACTERS
    return paragraphs(text[:_CHARACTERS] + f"\n\n[{rest:,} more characters]" * (rest > 0))


def rewrites(store: Store, experiment: Experiment, cells: list[CellRecord]) -> dict[str, list[Pair]]:
    """By the first row that uses them: the first drafts that were wrong, and the first that were right."""
    finished, found = store.finished(), {}
    users: dict[str, str] = {}
    for cell in cells:
        for select in (experiment.steps[key] for key in cell.steps if key in finished and key.startswith("select")):
            if "draft" in experiment.steps[select.inputs["outputs"]].inputs:
                users.setdefault(select.key, f"{cell.scale} {cell.method}")
    for key, name in islice(users.items(), _STEPS):
        step = experiment.steps[experiment.steps[key].inputs["outputs"]]
        written = {row["id"]: row for row in islice(store.rows(key), _LOOKED_AT)}
        questions, drafts = (rows_of(store, step.inputs[role], written.keys()) for role in ("questions", "draft"))
        pairs: dict[bool, list[Pair]] = {False: [], True: []}
        for identifier, row in written.items():
            question, draft = questions[identifier], drafts[identifier]
            was_right = bool(score(extract_answer(draft["final"]), question["answer"], question["aliases"]).em)
            texts = _short(f"{draft['reasoning']}\n\n{draft['final']}"), _short(row["reasoning"])
            pairs[was_right].append(Pair(question["question"], question["answer"], was_right, *texts))
        found[name] = pairs[False][:_EACH_KIND] + pairs[True][:_EACH_KIND]
    return found
