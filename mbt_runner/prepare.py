"""Adds the steps that an experiment's GPUs wait for: downloading its models, and checking its data and prompts."""

from collections.abc import Mapping, Set

from mbt_runner.experiment import Experiment
from mbt_runner.graph import Graph
from mbt_stages.model import Model
from mbt_stages.settings import digest
from mbt_stages.stages import check, download
from mbt_stages.stages.generate import Generate
from mbt_stages.stages.grpo import Grpo
from mbt_stages.stages.judge import Judge
from mbt_stages.stages.sft import Sft
from mbt_stages.weights import download_key
from mbt_stages.work import Step

_CONTEXT = "Raise the model's `context`"


def _untuned(model: Model, steps: Mapping[str, Step]) -> Model:
    """Tuning changes neither the tokenizer nor the context."""
    weights = model.weights
    while weights.step and (start := steps[weights.step].model):
        weights = start.weights
    return model.model_copy(update={"weights": weights})


def _prompts(step: Step, model: Model) -> check.Prompts | None:
    """By the rule that its stage will apply."""
    own: dict[str, object]
    settings: Generate | Judge | Sft | Grpo
    if step.stage in ("generate", "judge"):
        settings = (Generate if step.stage == "generate" else Judge).model_validate(step.settings)
        own = {"reasoning_effort": settings.sampling.reasoning_effort, "allowed": settings.max_failed_share}
        own["cure"] = f"{_CONTEXT}, or `max_failed_share` to go on without them."
    elif step.stage == "sft":
        settings = Sft.model_validate(step.settings)
        own = {"max_length": settings.options.max_length, "cure": f"{_CONTEXT}, or `sft.max_length`."}
    elif step.stage == "grpo":
        settings = Grpo.model_validate(step.settings)
        own = {"room": settings.options.max_tokens, "cure": f"{_CONTEXT}, or lower `grpo.max_tokens`."}
    else:
        return None
    questions = step.inputs["questions"]
    given = {"step": step.name, "model": model, "questions": questions, "conversation": settings.conversation}
    return check.Prompts.model_validate(given | own)


def prepared(experiment: Experiment, finished: Set[str], checked: Set[str], downloads: bool) -> Experiment:
    """`checked` has the hashes of prompts that have passed before."""
    missing = [step for step in experiment.wanted_steps() if step.key not in finished]
    models = {step.key: _untuned(step.model, experiment.steps) for step in missing if step.model}
    added = Graph()
    hub = {download_key(model.weights): model.weights for model in models.values() if model.weights.hub and downloads}
    for key, weights in hub.items():
        settings = download.Download.model_validate(weights.model_dump(include={"hub", "commit", "size"}))
        added.add(f"download/{weights.name}", download.STAGE, settings, {}, key=key)
    first = [*added.steps, *(step.key for step in missing if step.stage in ("load", "import"))]

    found = [_prompts(experiment.steps[key], model) for key, model in models.items()]
    distinct = {digest(prompts): prompts for prompts in reversed(found) if prompts}
    if unchecked := [prompts for name, prompts in reversed(distinct.items()) if name not in checked]:
        key = added.add("check/prompts", check.STAGE, check.Check(prompts=unchecked), {})
        added.steps[key].after, first = first, [key]
    waiting = {key: experiment.steps[key].model_copy(update={"after": first}) for key in models}
    return experiment.model_copy(update={"steps": experiment.steps | waiting | added.steps})
