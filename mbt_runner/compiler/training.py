"""A cell's SFT and GRPO steps. A smoke run keeps the real run's GPUs, and shrinks the batch to a few rows on each."""

from mbt_runner.capacity import Size
from mbt_runner.compiler.builder import Builder, loaded_as
from mbt_runner.spec.cell import Cell
from mbt_stages.attempt import S, Stage
from mbt_stages.model import Weights
from mbt_stages.stages import grpo, sft
from mbt_stages.training.launch import SMOKE_UPDATES

_SMOKE_ROWS = 16
"""Of an SFT update, on each GPU: enough to fill a micro-batch."""


def sft_step(builder: Builder, cell: Cell, start: Weights, traces: str) -> Weights:
    options = cell.sft
    size = builder.capacity.for_training(start.size, options.batch_size, options.gpus)
    if builder.smoke:
        batch = min(options.batch_size, _SMOKE_ROWS * size.gpus)
        options = options.model_copy(update={"batch_size": batch})
    turn = builder.user_with_ratio(cell) if cell.recipe.prune == "tokenskip" else builder.user(cell, "student")
    conversation = builder.conversation(cell, [turn])
    settings = sft.Sft(options=options, conversation=conversation, seed=cell.seed, smoke=builder.smoke)
    return _train(
        builder, cell, sft.STAGE, settings, start, size, questions=builder.trace_questions(cell), traces=traces
    )


def grpo_step(builder: Builder, cell: Cell, start: Weights) -> Weights:
    reward, cap = cell.grpo.reward, cell.student.capped(cell.grpo.max_tokens)
    options = grpo.GrpoOptions.model_validate(cell.grpo.model_dump(exclude={"reward"}) | {"max_tokens": cap})
    size = builder.capacity.for_training(start.size, options.prompts_per_update, options.gpus)
    if builder.smoke:
        batch = min(options.prompts_per_update, 2 * size.gpus)
        options = options.model_copy(update={"steps": SMOKE_UPDATES, "batch_size": batch, "update_size": batch})
    settings = grpo.Grpo(
        options=options,
        conversation=builder.conversation(cell, [builder.user(cell, "student")]),
        scorer=builder.spec.scorer,
        reward=None if reward == "f1" else "em" if reward == "em" else builder.sources.code(reward),
        seed=cell.seed,
        smoke=builder.smoke,
    )
    return _train(builder, cell, grpo.STAGE, settings, start, size, questions=builder.questions())


def _train(
    builder: Builder, cell: Cell, stage: Stage[S], settings: S, start: Weights, size: Size, **inputs: str
) -> Weights:
    model = loaded_as(cell.student, start).model_copy(update={"quantization": None})
    key = builder.graph.add(f"{cell.name}/{stage.name}", stage, settings, inputs, model, size)
    return Weights(name=builder.graph.steps[key].name, size=start.size, step=key)
