"""The GRPO loop."""

import time
from collections.abc import Iterator
from itertools import count, islice
from statistics import fmean

import torch
from accelerate.utils import gather_object
from torch import Tensor

from mbt_stages.attempt import Attempt
from mbt_stages.errors import UserError
from mbt_stages.files import Row
from mbt_stages.function import Code
from mbt_stages.samples import write_samples
from mbt_stages.settings import row_seed
from mbt_stages.stages.grpo import Grpo, GrpoOptions
from mbt_stages.training.harness import Harness, fitted, longest_first, shuffled
from mbt_stages.training.objective import group_advantages, token_losses
from mbt_stages.training.packing import Group, Target
from mbt_stages.training.passes import Inputs
from mbt_stages.training.rollouts import open_rollouts
from mbt_stages.training.trainer import PackedTrainer, Pass
from mbt_stages.user_code import call, row_for
from mbt_stages.work import Summary


def prompt_order(questions: int, options: GrpoOptions, seed: int) -> list[int]:
    """The question at each place of the whole run, in shuffled epochs."""
    drawn = (index for epoch in count() for index in shuffled(questions, seed, epoch))
    return list(islice(drawn, options.steps * options.batch_size))


class GrpoTrainer(PackedTrainer):
    def __init__(self, settings: Grpo, harness: Harness, questions: list[Row], longest: int) -> None:
        """`questions` are those of the whole run, in order."""
        self._settings, self._questions, options = settings, questions, settings.options
        super().__init__(
            harness,
            longest,
            rollouts=True,
            temperature=options.temperature,
            max_steps=options.steps * options.updates_per_batch,
            learning_rate=options.learning_rate,
            lr_scheduler_type="constant",
            weight_decay=options.weight_decay,
            max_grad_norm=options.max_grad_norm,
        )
        self.rollouts = open_rollouts(self, options, longest)
        self.reference = self.frozen() if options.kl_coefficient else None
        self._updates: list[tuple[list[Pass], list[Tensor], list[Tensor]]] = []
        self._marks: list[float] = []

    def update(self, number: int) -> Tensor:
        options = self._settings.options
        self.model.eval()  # no dropout: the policy must be the one that was sampled
        if not self._updates:
            self._prepare(number // options.updates_per_batch)
        passes, old, reference = self._updates.pop(0)

        def objective(at: int, inputs: Inputs, policy: Tensor) -> dict[str, Tensor]:
            then, start = (known[at] if known else policy.detach() for known in (old, reference))
            return token_losses(policy, then, start, inputs.advantages, options.clip, options.kl_coefficient)

        return self.accumulate(passes, objective)

    def _prepare(self, batch: int) -> None:
        """Samples a batch, and scores it with the old policy and the reference."""
        size, self._marks = self._settings.options.prompts_per_update, [self._now()]
        groups = list(self._sample(batch))
        self._marks.append(self._now())
        for start in range(0, len(groups), size):
            passes = self.passes(groups[start : start + size])
            old = self.log_probabilities(self.policy, passes) if start else []  # at first it is the policy itself
            self._updates.append(
                (passes, old, self.log_probabilities(self.reference, passes) if self.reference else [])
            )
        self._marks.append(self._now())

    def _sample(self, batch: int) -> Iterator[Group]:
        settings, options, chat = self._settings, self._settings.options, self.harness.chat
        questions = self._questions[batch * options.batch_size :][: options.batch_size]
        prompts = [chat.prompt(settings.conversation.messages(question)) for question in questions]
        with self.accelerator.split_between_processes(list(range(len(prompts)))) as own:
            places = [(place, sample) for place in own for sample in range(options.group_size)]
        # Seeded by place, so that a resumed run samples what an unbroken one would.
        seeds = [row_seed(settings.seed, f"batch {batch}, prompt {place}", sample) for place, sample in places]
        outputs = self.rollouts.sample([prompts[place] for place, _ in places], seeds)
        graded = self._rewards([questions[place] for place, _ in places], outputs)
        outputs, (rewards, f1s) = gather_object(outputs), zip(*gather_object(graded), strict=True)

        table = torch.tensor(rewards).view(-1, options.group_size)
        mean_length, sequences = fmean(map(len, outputs)), options.prompts_per_update * options.group_size
        self.curves |= {
            "reward": fmean(rewards),
            **({"f1": fmean(f1s)} if settings.reward else {}),
            "equal_reward_groups": (table == table[:, :1]).all(1).float().mean().item(),
            "tokens": mean_length,
            "cut_off": fmean(map(self._is_cut, outputs)),
        }
        targets = [
            Target(output, 1 / (sequences * (len(output) if options.average == "sequence" else mean_length)), advantage)
            for output, advantage in zip(outputs, group_advantages(table).flatten().tolist(), strict=True)
        ]
        for place, prompt in enumerate(prompts):
            yield Group(prompt, targets[place * options.group_size : (place + 1) * options.group_size])

    def _rewards(self, questions: list[Row], outputs: list[list[int]]) -> list[tuple[float, float]]:
        """With each output's F1."""
        chat, attempt, reward = self.harness.chat, self.harness.attempt, self._settings.reward
        rows = []
        for question, tokens in zip(questions, outputs, strict=True):
            reasoning, final = chat.split(tokens, chat.opens_reasoning)
            output = {"reasoning": reasoning, "final": final, "tokens": len(tokens), "cut_off": self._is_cut(tokens)}
            rows.append(row_for(question, output, self._settings.scorer))
        if self.harness.is_main:  # the latest batch's are published
            write_samples(
                attempt, ({"Gold": r["answer"], "Reasoning": r["reasoning"], "Reply": r["final"]} for r in rows)
            )
        if isinstance(reward, Code):
            return [(call(reward, "reward", attempt.store, dict(row)), row["f1"]) for row in rows]
        return [(float(row[reward or "f1"]), row["f1"]) for row in rows]

    def _is_cut(self, output: list[int]) -> bool:
        return output[-1] not in self.model.generation_config.eos_token_id

    def _now(self) -> float:
        if self.args.device.type == "cuda":
            torch.cuda.synchronize()
        return time.monotonic()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._marks and not self._updates:  # a batch has ended
            (began, sampled, scored), ended, self._marks = self._marks, self._now(), []
            spent = {"rollout": sampled - began, "reference": scored - sampled, "update": ended - scored}
            self.curves |= {f"time_share/{part}": seconds / (ended - began) for part, seconds in spent.items()}
            self.curves["batch_seconds"] = ended - began
        super().log(logs, start_time)


def build_trainer(settings: Grpo, harness: Harness) -> tuple[GrpoTrainer, Summary]:
    options, attempt, chat = settings.options, harness.attempt, harness.chat
    texts = (chat.render(settings.conversation.messages(question)) for question in attempt.rows("questions"))
    lengths = list(map(len, chat.encode_all(texts)))
    fitting = [index for index, length in enumerate(lengths) if length + options.max_tokens <= chat.context]
    if not fitting:
        raise UserError(
            f"No training prompt leaves room for {options.max_tokens} new tokens in a context of {chat.context}. "
            "Lower `grpo.max_tokens`, or raise the student's `context`."
        )
    if settings.smoke:
        places = longest_first([lengths[index] for index in fitting], options.steps * options.batch_size)
    else:
        places = prompt_order(len(fitting), options, settings.seed)
    used = {fitting[place] for place in places}
    rows = {index: row for index, row in enumerate(attempt.rows("questions")) if index in used}
    longest = max(lengths[index] for index in used) + options.max_tokens
    trainer = GrpoTrainer(settings, harness, [rows[fitting[place]] for place in places], longest)
    return trainer, fitted(len(fitting), len(lengths))


def train(settings: Grpo, attempt: Attempt) -> Summary:
    harness = Harness(attempt, settings.options, settings.seed)
    # Rollouts are not saved, so a checkpoint is taken only between batches.
    return harness.train(*build_trainer(settings, harness), save_multiple=settings.options.updates_per_batch)
