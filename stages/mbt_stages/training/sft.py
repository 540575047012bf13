"""The SFT loop."""

import math
from array import array
from collections.abc import Iterator

from torch import Tensor

from mbt_stages.attempt import Attempt
from mbt_stages.errors import UserError
from mbt_stages.samples import write_samples
from mbt_stages.stages.sft import Sft, SftOptions
from mbt_stages.training.harness import Harness, fitted, longest_first, shuffled
from mbt_stages.training.launch import SMOKE_UPDATES
from mbt_stages.training.packing import Group, Target
from mbt_stages.training.trainer import PackedTrainer
from mbt_stages.work import Summary

Example = tuple["array[int]", "array[int]"]
"""The prompt that evaluation sends, and the target, which alone carries loss."""


def examples(settings: Sft, harness: Harness) -> Iterator[Example]:
    """The template never sees the target: Qwen3's would rewrite its reasoning."""
    chat = harness.chat
    texts = (
        text
        for question, trace in harness.attempt.with_questions("traces")
        for text in (
            chat.render(settings.conversation.messages(question, ratio=trace.get("ratio"))),
            chat.frame(trace["reasoning"], trace["final"]),
        )
    )
    # Tokenised apart, so that no token straddles the point where sampling starts.
    encoded = chat.encode_all(texts)
    for prompt, target in zip(encoded, encoded, strict=True):
        yield array("i", prompt), array("i", [*target, chat.end_of_turn])


def batches_of(rows: int, options: SftOptions, seed: int) -> list[list[int]]:
    """The rows of each update. An epoch's last may be short."""
    epochs, size = (shuffled(rows, seed, epoch) for epoch in range(options.epochs)), options.batch_size
    return [order[start : start + size] for order in epochs for start in range(0, rows, size)]


class SftTrainer(PackedTrainer):
    def __init__(self, options: SftOptions, harness: Harness, batches: list[list[Example]]) -> None:
        self.batches = batches
        super().__init__(
            harness,
            longest=max(len(prompt) + len(target) for batch in batches for prompt, target in batch),
            max_steps=len(batches),
            learning_rate=options.learning_rate,
            lr_scheduler_type=options.schedule,
            # Warm-up starts at a rate of 0, so a run of one update must have none.
            warmup_steps=min(math.ceil(options.warmup_ratio * len(batches)), len(batches) - 1),
            weight_decay=options.weight_decay,
            max_grad_norm=options.max_grad_norm,
        )

    def update(self, number: int) -> Tensor:
        """Eq. 5, as a mean over all target tokens of the batch."""
        self.model.train()
        weight = 1 / sum(len(target) for _, target in self.batches[number])
        groups = [Group(list(prompt), [Target(list(target), weight)]) for prompt, target in self.batches[number]]
        return self.accumulate(self.passes(groups), lambda at, inputs, policy: {"loss": -policy})


def build_trainer(settings: Sft, harness: Harness) -> tuple[SftTrainer, Summary]:
    options, attempt, decode = settings.options, harness.attempt, harness.chat.tokenizer.decode
    limit, total = min(options.max_length, harness.chat.context), attempt.count("traces")
    rows = [row for row in examples(settings, harness) if sum(map(len, row)) <= limit]
    if not rows:
        raise UserError(
            f"All {total} training rows are longer than {limit} tokens. "
            "Raise `sft.max_length` or the student's `context`."
        )
    if settings.smoke:
        order = longest_first([sum(map(len, row)) for row in rows], SMOKE_UPDATES * options.batch_size)
        batches = [order[update::SMOKE_UPDATES] for update in range(SMOKE_UPDATES)]
    else:
        batches = batches_of(len(rows), options, settings.seed)
    if harness.is_main:
        write_samples(attempt, ({"Prompt": decode(list(p)), "Trained on": decode(list(t))} for p, t in rows))
    trainer = SftTrainer(options, harness, [[rows[index] for index in batch] for batch in batches])
    return trainer, fitted(len(rows), total)


def train(settings: Sft, attempt: Attempt) -> Summary:
    harness = Harness(attempt, settings.options, settings.seed)
    return harness.train(*build_trainer(settings, harness))
