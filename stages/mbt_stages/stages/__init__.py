"""The stages, one a module. Each imports its heavy libraries only when it runs."""

from typing import Any

from mbt_stages.attempt import Stage
from mbt_stages.stages import generate, grpo, import_traces, judge, load, prune, score, select, sft

STAGES: dict[str, Stage[Any]] = {
    module.STAGE.name: module.STAGE
    for module in (load, generate, import_traces, select, prune, sft, grpo, score, judge)
}
