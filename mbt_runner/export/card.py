"""The model card of a tuned cell. It names no path and no endpoint, since it is made to be published."""

import textwrap
from pathlib import PurePath
from typing import Any

from huggingface_hub import ModelCardData

from mbt_runner.experiment import CellRecord, Experiment
from mbt_runner.graph import with_ancestors
from mbt_runner.report.markdown import as_markdown, escape
from mbt_runner.report.model import Report
from mbt_stages.errors import UserError
from mbt_stages.model import Weights
from mbt_stages.prompts import Conversation
from mbt_stages.training.launch import Placement
from mbt_stages.work import Step

_SHOWN_STAGES = ("import", "generate", "select", "custom", "prune", "sft", "grpo")
_WRITES = {
    "draft": "answers unaided",
    "solve": "writes a solution, shown the answer",
    "rewrite": "rewrites each draft, shown the answer",
    "synthesize": "writes a trace, shown the answer",
}
_EXAMPLE = {"id": "", "question": "QUESTION", "passages": [{"title": "TITLE", "text": "TEXT"}] * 2}


def _weights(weights: Weights) -> str:
    return f"{weights.hub} at {weights.commit}" if weights.hub else weights.name


def _data(step: Step) -> str:
    given = step.settings
    parts = [given["name"], *(given.get(name) for name in ("config", "split", "file"))]
    parts += [f"commit {given['commit']}" if given["hub"] else f"SHA-256 {given['blob']}"]
    return ", ".join(filter(None, [*parts, given.get("limit") and f"a sample of {given['limit']:,}"]))


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {value}"
        for name, value in settings.items()
        if value is not None and name not in Placement.model_fields
    )


def _what(step: Step) -> str:
    given = step.settings
    if step.stage == "generate" and step.model:
        does = _WRITES.get(step.name.rpartition("/")[2].partition("-")[0], "writes")
        return f"{_weights(step.model.weights)} {does}, with {_listed(given['sampling'])}"
    if step.kind == "training":
        reward = {"reward": step.code or given["reward"] or "f1"} if step.stage == "grpo" else {}
        return f"{step.stage.upper()}, with {_listed(reward | given['options'] | {'seed': given['seed']})}"
    if step.stage == "custom":
        return f"The {given['use']} {step.code}"
    if step.stage == "select":
        return f"Keeps usable traces: {given['keep']}"
    return f"Reads {_data(step)}" if step.stage == "import" else f"Prunes with {step.model and step.model.weights.name}"


def _prompt(step: Step) -> str:
    conversation = Conversation.model_validate(step.settings["conversation"])
    try:
        return conversation.messages(_EXAMPLE, ratio=1)[0]["content"]
    except UserError:  # it needs more passages
        return conversation.turns[0].template.strip()


def model_card(experiment: Experiment, cell: CellRecord, report: Report, rows: dict[str, int]) -> str:
    """`rows` has the size of each finished step."""
    steps = [experiment.steps[key] for key in with_ancestors(experiment.steps, [cell.checkpoint or ""])]
    last = steps[-1]
    base = next(s.model.weights for s in steps if s.kind == "training" and s.model and not s.model.weights.step)
    data = experiment.steps[last.inputs["questions"]]
    header = ModelCardData(
        base_model=base.hub,
        datasets=list(filter(None, [data.settings["hub"]])) or None,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["mbt-runner", "reasoning"],
    )
    recipe = [step for step in steps if step.stage in _SHOWN_STAGES]
    phases = [f"- {escape(phase)}" for phase in (cell.params.get("phases") or {}).values()]
    evaluated = {name: experiment.steps[evaluation.questions] for name, evaluation in cell.evaluations.items()}
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {escape(f'{PurePath(base.name).name}, {cell.method}')}",
        escape(f"{_weights(base)}, tuned by mbt-runner as the row {cell.method} of the experiment {experiment.name}."),
        "Its licence follows from those of that model, of the data, and of any teacher.",
        "## Recipe",
        "\n".join(f"{n}. {escape(_what(step))}. Rows: {rows[step.key]:,}." for n, step in enumerate(recipe, 1)),
        *(["Its phases are not the paper's:", "\n".join(phases)] if phases else []),
        "## Data",
        "\n".join(
            f"- {escape(f'{use}: {_data(step)}')}"
            for use, step in {"Training": data, **{f"Evaluation as {n}": step for n, step in evaluated.items()}}.items()
        ),
        "## Prompt",
        "It was trained on a user's message like this one, and puts its answer in `<answer>` tags.",
        textwrap.indent(_prompt(last), "    "),
        *(as_markdown(result).strip() for result in report.results if not result.is_empty),
    ]
    return "\n\n".join(sections) + "\n"
