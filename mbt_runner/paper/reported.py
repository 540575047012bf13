"""The paper's own numbers, and whether a cell has the set-up that produced them.

`reported.csv` holds the values in its tables, but for two that cannot be compared: the undefined accuracy of
Tables A1-A3, and `len_incorrect`, which disagrees with the paper's other lengths.
"""

import csv
from collections import defaultdict
from functools import cache
from importlib import resources

from mbt_runner.paper.released import STUDENTS, released_traces
from mbt_runner.recipes import RECIPES, name_of
from mbt_runner.report.metrics import rubrics_for
from mbt_runner.spec.cell import Cell
from mbt_runner.spec.cells import show_setting
from mbt_runner.spec.models import DatasetSpec, JudgeSpec, ModelSpec, TeacherSpec
from mbt_runner.spec.schema import Spec
from mbt_stages.phases import PHASES
from mbt_stages.rubrics import RubricName, prompt_name
from mbt_stages.settings import Settings, digest

_MODELS = {
    "teacher": TeacherSpec(model="openai/gpt-oss-120b", reasoning_effort="high", context=32768),
    "judge": JudgeSpec(model="google/gemma-4-31B-it", context=32768),
}
_TRAIN = DatasetSpec(hub="hotpotqa/hotpot_qa", config="distractor", split="train")
_DATASETS = {
    "hotpotqa": DatasetSpec(hub="hotpotqa/hotpot_qa", config="distractor", split="validation"),
    "musique": DatasetSpec(hub="dgslibisey/MuSiQue", split="validation"),
    "2wiki": DatasetSpec(hub="framolfese/2WikiMultihopQA", split="validation"),
}
_DEFAULTS = Spec()


@cache
def _reported() -> dict[tuple[str, str, str], dict[str, float]]:
    found: dict[tuple[str, str, str], dict[str, float]] = defaultdict(dict)
    for row in csv.DictReader(resources.files("mbt_runner.paper").joinpath("reported.csv").read_text().splitlines()):
        found[row["scale"], row["method"], row["dataset"]][row["metric"]] = float(row["value"])
    return dict(found)


def _same(ours: Settings | None, theirs: Settings) -> bool:
    """In all that can change a result. A pinned revision is taken to be the paper's."""
    return ours is not None and digest(ours.model_copy(update={"revision": None})) == digest(theirs)


def is_papers_split(train: DatasetSpec, evaluate: DatasetSpec) -> bool:
    """Whether the paper trains on the one and evaluates on the other, whatever sample is taken of them."""
    ours = [dataset.model_copy(update={"limit": None}) for dataset in (train, evaluate)]
    return _same(ours[0], _TRAIN) and any(_same(ours[1], known) for known in _DATASETS.values())


def _methods(spec: Spec, cell: Cell) -> list[str]:
    """The paper's names for this cell's method, whatever its label. The standard `distill` is also a row of A7."""
    student, recipe = cell.student, cell.recipe
    usual_sft = cell.sft.model_copy(update=_DEFAULTS.sft.model_dump(include={"learning_rate", "batch_size"}))
    sections = {name: usual_sft if name == "sft" else getattr(cell, name) for name in cell.sections}
    if not (
        all(digest(settings) == digest(getattr(_DEFAULTS, name)) for name, settings in sections.items())
        and not any(getattr(cell.prompts, name) for name in cell.prompts_used)
        and (cell.phases == PHASES or not cell.follows_phases)
        and not cell.start
        and (spec.scorer, cell.drop_leaks) == (_DEFAULTS.scorer, False)
        and _same(student, ModelSpec(model=student.model))
        and (not recipe.trains or (_same(spec.datasets[spec.train or ""], _TRAIN) and spec.overlap != "drop"))
        and (not cell.uses_teacher or _same(cell.teacher, _MODELS["teacher"]))
        and (not cell.imported or _is_released(cell, student.model))
    ):
        return []
    name = name_of(recipe, "")
    swept = f"{name} lr={show_setting(cell.sft.learning_rate)} batch={cell.sft.batch_size}"
    if recipe.traces and cell.sft != usual_sft:
        return [swept]
    return [name] if recipe != RECIPES["distill"] else [name, swept] if cell.row.swept else [swept, name]


def _is_released(cell: Cell, student: str) -> bool:
    released = released_traces(cell.recipe, student)
    return released is not None and _same(cell.imported, released)


def _same_judging(spec: Spec, cell: Cell, rubric: RubricName) -> bool:
    role = spec.role_for(rubric)
    is_built_in = not getattr(spec.prompts, prompt_name(rubric)) and (rubric != "mqi" or cell.phases == PHASES)
    return is_built_in and role == _DEFAULTS.role_for(rubric) and _same(getattr(spec, role), _MODELS[role])


def reported_values(spec: Spec, cell: Cell, dataset: str) -> dict[str, float]:
    """By metric, for those whose models, data, method and judge are the paper's. Names in the spec do not matter."""
    scale = STUDENTS.get(cell.student.model)
    theirs = next((name for name, known in _DATASETS.items() if _same(spec.datasets[dataset], known)), None)
    if not (scale and theirs):
        return {}
    found = {
        m: value for name in _methods(spec, cell) for m, value in _reported().get((scale, name, theirs), {}).items()
    }
    others = {rubric for rubric in rubrics_for(found, has_judge=True) if not _same_judging(spec, cell, rubric)}
    return {
        metric: value for metric, value in found.items() if others.isdisjoint(rubrics_for([metric], has_judge=True))
    }
