"""The stages, one a module. Each imports its heavy libraries only when it runs."""

from typing import Any

from mbt_stages.attempt import Stage
from mbt_stages.stages import generate, grpo, judge, load, score, select, sft

STAGES: dict[str, Stage[Any]] = {
    stage.name: stage
    for stage in (load.STAGE, generate.STAGE, select.STAGE, sft.STAGE, grpo.STAGE, score.STAGE, judge.STAGE)
}
