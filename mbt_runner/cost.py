"""What a step should cost on an H100, by a simple model. docs/speed.md states it. Nothing here is a measurement."""

from mbt_stages.training.launch import SMOKE_UPDATES
from mbt_stages.work import Step

HOUR = 3600
UNKNOWN_ROWS, BYTES_A_ROW = 10_000, 6000
KNOWN_ROWS = {
    ("hotpotqa/hotpot_qa", "train"): 90_447,
    ("hotpotqa/hotpot_qa", "validation"): 7405,
    ("dgslibisey/MuSiQue", "validation"): 2417,
    ("framolfese/2WikiMultihopQA", "validation"): 12_576,
}

_FLOPS, _CACHE_SECONDS = 300e12, 100e-6
_START_SECONDS, _LOADED_A_SECOND = 120, 0.5e9
_PROMPT, _OUTPUT, _DELIBERATION, _VERDICT, _SHORT_PROMPT = 1450, 700, 1500, 20, 300
_STEPS_SCORED = 8


def units(step: Step, rows: int) -> int:
    """What a step's time grows with: rows, rows trained on, or rollouts."""
    options = step.settings.get("options", {})
    if step.stage == "grpo":
        return int(options["steps"] * options["batch_size"] * options["group_size"])
    if step.stage == "sft":
        return int(SMOKE_UPDATES * options["batch_size"] if step.settings["smoke"] else rows * options["epochs"])
    return rows


def _tokens(step: Step) -> tuple[float, float]:
    """For one unit: tokens of forward passes, a backward pass counting double, and tokens sampled."""
    settings = step.settings
    if step.stage == "sft":
        return 3 * (_PROMPT + _OUTPUT), 0
    if step.stage == "grpo":  # sampler 1, old policy 0.5, reference 1, policy 3
        output = min(_OUTPUT, settings["options"]["max_tokens"])
        return 5.5 * (_PROMPT / settings["options"]["group_size"] + output), output
    if step.kind == "pruning":
        return _PROMPT + _STEPS_SCORED * _OUTPUT if "drop" in settings["by"] else _OUTPUT, 0
    sampling = settings["sampling"]
    usual = _DELIBERATION if sampling["reasoning_effort"] else _VERDICT if step.stage == "judge" else _OUTPUT
    output = min(usual, sampling["max_tokens"])
    return (_SHORT_PROMPT if settings.get("rubric") == "answer" else _PROMPT) + output, output


def gpu_hours(step: Step, rows: int) -> float:
    """Without the start of its Job."""
    if step.model is None or step.endpoint:
        return 0
    passed, sampled = _tokens(step)
    # A token takes two operations for each parameter, and a parameter has two bytes.
    return units(step, rows) * (passed * step.model.weights.size / _FLOPS + sampled * _CACHE_SECONDS) / HOUR


def start_hours(step: Step) -> float:
    """How long a Job holds its GPUs before its first row."""
    return (_START_SECONDS + step.model.weights.size / _LOADED_A_SECOND) / HOUR if step.model else 0
