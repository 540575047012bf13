"""The SFT loop."""

import math
from collections.abc import Iterator

import pyarrow as pa
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from mbt_stages.attempt import Attempt
from mbt_stages.chat import Chat
from mbt_stages.engines.interface import Message
from mbt_stages.errors import UserError
from mbt_stages.files import Row
from mbt_stages.samples import write_samples
from mbt_stages.stages.sft import Sft, SftOptions
from mbt_stages.training.harness import Harness, fitted, longest_first, shuffled
from mbt_stages.training.launch import SMOKE_UPDATES
from mbt_stages.work import Summary

IGNORED = -100
_SCHEMA = pa.schema(dict.fromkeys(["input_ids", "labels"], pa.large_list(pa.int32())))


def example(chat: Chat, messages: list[Message], trace: Row) -> Row:
    """The prompt that evaluation sends, then the target, which alone carries loss.

    The template never sees the target: Qwen3's would rewrite its reasoning.
    """
    prompt, target = chat.prompt(messages), chat.target(trace["reasoning"], trace["final"])
    return {"input_ids": prompt + target, "labels": [IGNORED] * len(prompt) + target}


def row_order(rows: int, options: SftOptions, seed: int) -> list[int]:
    """The row at each place of the whole run. Row number `rows`, which carries no loss, fills each epoch's last batch.

    Left to itself, the trainer would even out several processes by training on some rows twice.
    """
    filling = [rows] * (-rows % options.batch_size)
    return [index for epoch in range(options.epochs) for index in shuffled(rows, seed, epoch) + filling]


def _shown(chat: Chat, rows: Dataset) -> Iterator[dict[str, str]]:
    for row in rows:
        start = row["labels"].count(IGNORED)
        prompt, target = row["input_ids"][:start], row["input_ids"][start:]
        yield {"Prompt": chat.tokenizer.decode(prompt), "Trained on": chat.tokenizer.decode(target)}


def build_trainer(settings: Sft, harness: Harness) -> tuple[SFTTrainer, Summary]:
    options, attempt, chat = settings.options, harness.attempt, harness.chat
    limit = min(options.max_length, chat.context)
    examples = (
        example(chat, settings.conversation.messages(question, ratio=trace.get("ratio")), trace)
        for question, trace in attempt.with_questions("traces")
    )
    total = attempt.count("traces")
    fitting = [pa.RecordBatch.from_pylist([row], _SCHEMA) for row in examples if len(row["input_ids"]) <= limit]
    if not fitting:
        raise UserError(
            f"All {total} training rows are longer than {limit} tokens. "
            "Raise `sft.max_length` or the student's `context`."
        )
    if settings.smoke:
        order = longest_first([len(row["input_ids"][0]) for row in fitting], SMOKE_UPDATES * options.batch_size)
    else:
        order = row_order(len(fitting), options, settings.seed)
    updates = len(order) // options.batch_size
    arguments = SFTConfig(
        **harness.arguments(options.batch_size),
        learning_rate=options.learning_rate,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        lr_scheduler_type=options.schedule,
        # Warm-up starts at a rate of 0, so a run of one update must have none.
        warmup_steps=min(math.ceil(options.warmup_ratio * updates), updates - 1),
        weight_decay=options.weight_decay,
        max_grad_norm=options.max_grad_norm,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    filler = pa.RecordBatch.from_pylist([{"input_ids": [chat.end_of_turn] * 2, "labels": [IGNORED] * 2}], _SCHEMA)
    rows = Dataset(pa.Table.from_batches([*fitting, filler]).combine_chunks(), fingerprint=attempt.step.key)
    if harness.is_main:
        write_samples(attempt, _shown(chat, rows.take(len(fitting))))
    trainer = SFTTrainer(
        harness.load_model(), arguments, train_dataset=rows.select(order), processing_class=chat.tokenizer
    )
    return trainer, fitted(len(fitting), total)


def train(settings: Sft, attempt: Attempt) -> Summary:
    harness = Harness(attempt, settings.options, settings.seed)
    trainer, summary = build_trainer(settings, harness)
    summary.metrics = harness.train(trainer)
    return summary
