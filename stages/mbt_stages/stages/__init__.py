"""The stages, one a module. Each imports its heavy libraries only when it runs."""

from typing import Any

from mbt_stages.attempt import Stage
from mbt_stages.errors import UserError
from mbt_stages.stages import (
    check,
    custom,
    download,
    generate,
    grpo,
    import_traces,
    judge,
    load,
    prune,
    score,
    select,
    sft,
)
from mbt_stages.work import FORMAT, Step

STAGES: dict[str, Stage[Any]] = {
    module.STAGE.name: module.STAGE
    for module in (download, load, check, generate, import_traces, select, custom, prune, sft, grpo, score, judge)
}


def stage_for(step: Step, store_format: int) -> Stage[Any]:
    stage = STAGES.get(step.stage)
    if store_format != FORMAT or stage is None or stage.version != step.version:
        raise UserError(
            f"{step.name} was written for another version of the {step.stage} stage. "
            "Use the same version of mbt-runner for the command, the controller and the Jobs' image, and apply again."
        )
    return stage
