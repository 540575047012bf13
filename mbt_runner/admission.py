"""What a store refuses to take on. The command compiles an experiment, so the controller trusts none of it."""

import shutil
from collections.abc import Iterable, Sequence

from mbt_k8s.site import Site
from mbt_runner.experiment import Experiment
from mbt_stages.errors import UserError
from mbt_stages.stages import stage_for
from mbt_stages.store import Store
from mbt_stages.training.memory import GIB
from mbt_stages.volume import FULL, bytes_in, trouble
from mbt_stages.work import Step

_WHILE_TRAINING = 12
"""Times the bfloat16 weights: two checkpoints, each of float32 weights and two Adam moments."""


def blobs_of(step: Step) -> set[str]:
    files = (step.model and step.model.weights.files) or {}
    return {*files.values(), *filter(None, [step.settings.get("blob"), step.code.blob if step.code else None])}


def _check_offered(step: Step, site: Site) -> None:
    if step.code and not site.allow_user_code:
        raise UserError(
            f"This site runs no code of users, such as {step.code}. Ask the admin for `site.allowUserCode`."
        )
    if (endpoint := step.endpoint) and endpoint.api_key_env and not site.secret_for(endpoint.api_key_env, endpoint.url):
        offers = ", ".join(f"{key.env} for {key.endpoint}" for key in site.api_keys) or "none"
        raise UserError(
            f"This site offers no {endpoint.api_key_env} for {endpoint.url}. It offers: {offers}. "
            "Ask the admin to add it to `site.apiKeys`."
        )


def _check_step(step: Step, experiment: Experiment, site: Site | None) -> None:
    stage = stage_for(step, experiment.format)
    stage.settings.model_validate(step.settings)
    uses_model = stage.kind not in ("plain", "preparation") and not step.endpoint
    if (
        step.kind != stage.kind
        or (step.endpoint and step.code)
        or experiment.steps.get(step.key) != step
        or {bool(step.gpus), bool(step.model and not step.endpoint)} != {uses_model}
    ):
        raise UserError(f"{step.name} is not a step that `mbt-run apply` makes.")
    if site:
        _check_offered(step, site)
    models = [step.model.model_dump()] if step.model else [found["model"] for found in step.settings.get("prompts", [])]
    for model in models:
        if site and model.get("trust_remote_code"):
            refusal = f"{model['weights']['name']} has `trust_remote_code`, which this site does not allow."
            if not site.allow_remote_code:
                raise UserError(f"{refusal} Choose another model, or ask the admin for `site.allowRemoteCode`.")
            if model["weights"].get("files") and not site.allow_user_code:
                raise UserError(
                    f"{refusal[:-1]} of a folder. Use a hub model, or ask the admin for `site.allowUserCode`."
                )


def bytes_to_come(steps: Iterable[Step], budget: int) -> int:
    """Downloads, tuned models, and the checkpoints of the largest trainings that can run at once."""
    total, trainings = 0, []
    for step in steps:
        if step.stage == "download":
            total += step.settings["size"]
        elif step.kind == "training" and step.model:
            total += step.model.weights.size * (2 if step.model.dtype == "float32" else 1)
            trainings.append((step.model.weights.size, step.gpus))
    for size, gpus in sorted(trainings, reverse=True):
        if gpus <= budget:
            total, budget = total + _WHILE_TRAINING * size, budget - gpus
    return total


def _check_room(store: Store, steps: Sequence[Step], others: Sequence[Step], budget: int) -> None:
    if not bytes_to_come(steps, budget):
        return
    together = {step.key: step for step in (*others, *steps)}
    needed = bytes_to_come(together.values(), budget) - sum(bytes_in(store.attempts(key)) for key in together)
    if needed > (free := shutil.disk_usage(store.root).free):
        whose = ", other experiments' included" if len(together) > len(steps) else ""
        raise UserError(
            f"The models and checkpoints to come need {needed / GIB:,.3g} GiB{whose}, and the store has "
            f"{free / GIB:,.3g} GiB free. {FULL} Or run a part, with --only."
        )


def admit(store: Store, experiment: Experiment, site: Site | None, others: Sequence[Step], budget: int) -> None:
    """`others` are the steps that other experiments have yet to run."""
    finished = store.finished()
    missing = [step for step in experiment.wanted_steps() if step.key not in finished]
    for step in missing:
        _check_step(step, experiment, site)
    if cause := trouble(store.root):
        raise UserError(cause)
    if not all(store.blob(sha).exists() for sha in set[str]().union(*map(blobs_of, missing))):
        raise UserError("One of the spec's files is not in the store, as after a `gc` just now. Apply it again.")
    _check_room(store, missing, others, budget)
