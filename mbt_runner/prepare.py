"""Adds the steps that an experiment's models wait for: downloads, and checks of data, prompts, endpoints and code."""

from collections.abc import Iterator, Mapping, Set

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


def untuned(model: Model, steps: Mapping[str, Step]) -> Model:
    """Tuning changes neither the tokenizer nor the context."""
    weights = model.weights
    while weights.step and (start := steps[weights.step].model):
        weights = start.weights
    return model.model_copy(update={"weights": weights})


def prompts_of(step: Step, model: Model) -> check.Prompts | None:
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


def _splits(experiment: Experiment) -> Iterator[check.Apart]:
    held_out: dict[str, dict[str, str]] = {}
    for cell in filter(lambda cell: cell.wanted, experiment.cells):
        own = {name: evaluation.questions for name, evaluation in cell.evaluations.items() if evaluation.held_out}
        for step in map(experiment.steps.__getitem__, cell.steps if own else ()):
            if step.kind == "training":
                held_out.setdefault(step.inputs["questions"], {}).update(own)
    for key, evaluation in held_out.items():
        yield check.Apart(name=experiment.steps[key].settings["name"], training=key, evaluation=evaluation)


def _add_checks(added: Graph, experiment: Experiment, missing: list[Step]) -> list[str]:
    """Those that need no model's files. An endpoint, or the image, may have changed since they last passed."""
    keys, occasion = [], sorted(step.key for step in missing)
    for apart in _splits(experiment):
        keys.append(added.add("check/overlap", check.STAGE, check.Check(apart=apart), {}))
        added.steps[keys[-1]].after = [apart.training, *apart.evaluation.values()]
    for code in dict.fromkeys(filter(None, (step.code for step in missing))):
        key = f"check-{digest(code, occasion)}"
        keys.append(added.add(f"check/{code}", check.STAGE, check.Check(code=code), {}, key=key))
    served: dict[str, tuple[Model, set[check.Probe]]] = {}
    for step in missing:
        if step.model and step.endpoint:
            probe = check.Probe(sampling=step.settings["sampling"], constrained=step.stage == "judge")
            served.setdefault(step.endpoint.model_dump_json(), (step.model, set()))[1].add(probe)
    for endpoint, (model, probes) in served.items():
        settings, key = check.Check(probes=sorted(probes, key=digest)), f"check-{digest(endpoint, occasion)}"
        keys.append(added.add(f"check/{model.weights.name}", check.STAGE, settings, {}, model, key=key))
    return keys


def prepared(experiment: Experiment, finished: Set[str], checked: Set[str], downloads: bool) -> Experiment:
    """`checked` has the hashes of prompts that have passed before."""
    missing = [step for step in experiment.wanted_steps() if step.key not in finished]
    models = {step.key: untuned(step.model, experiment.steps) for step in missing if step.model}
    added = Graph()
    hub = {download_key(model.weights): model.weights for model in models.values() if model.weights.hub and downloads}
    for key, weights in hub.items():
        settings = download.Download.model_validate(weights.model_dump(include={"hub", "commit", "size"}))
        added.add(f"download/{weights.name}", download.STAGE, settings, {}, key=key)
    first = [*added.steps, *(step.key for step in missing if step.stage in ("load", "import"))]
    first += (checks := _add_checks(added, experiment, missing) if models else [])

    found = [prompts_of(experiment.steps[key], model) for key, model in models.items() if not model.endpoint]
    distinct = {digest(prompts): prompts for prompts in reversed(found) if prompts}
    if unchecked := [prompts for name, prompts in reversed(distinct.items()) if name not in checked]:
        key = added.add("check/prompts", check.STAGE, check.Check(prompts=unchecked), {})
        added.steps[key].after, first = first, [key, *checks]
    waiting = {key: experiment.steps[key].model_copy(update={"after": first}) for key in models}
    return experiment.model_copy(update={"steps": experiment.steps | waiting | added.steps})
