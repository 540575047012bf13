"""The GRPO loop: TRL's, set and corrected to be the paper's."""

from itertools import count, islice
from typing import Any

import torch
from datasets import Dataset
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import split_tensor_dict

from mbt_stages.answers import extract_answer
from mbt_stages.attempt import Attempt
from mbt_stages.engines import uses_vllm
from mbt_stages.errors import UserError
from mbt_stages.hardware import visible_gpus
from mbt_stages.metrics import score
from mbt_stages.samples import write_samples
from mbt_stages.settings import row_seed
from mbt_stages.stages.grpo import Grpo, GrpoOptions
from mbt_stages.training.harness import Harness, fitted, longest_first, shuffled
from mbt_stages.work import Summary

_ROLLOUT_ROWS = 32


def group_advantages(rewards: torch.Tensor, epsilon: float = 1e-6) -> torch.Tensor:
    """Eq. 8, for one group a row."""
    rewards = rewards.double()  # in float32, equal rewards can differ from their mean by a tenth of epsilon
    spread = rewards.std(-1, correction=0, keepdim=True)
    return torch.div(rewards - rewards.mean(-1, keepdim=True), spread + epsilon).float()


def prompt_order(questions: int, options: GrpoOptions, seed: int, processes: int) -> list[int]:
    """The question at each place of the whole run, in shuffled epochs.

    TRL hands each process one stretch of a batch, and takes each update from all stretches. The order is dealt so
    that an update holds the same questions with any number of processes.
    """
    epochs = (shuffled(questions, seed, epoch) for epoch in count())
    drawn = (index for epoch in epochs for index in epoch)
    batches = (list(islice(drawn, options.batch_size)) for _ in range(options.steps))
    return [index for batch in batches for process in range(processes) for index in batch[process::processes]]


class PaperTrainer(GRPOTrainer):
    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        rewards: torch.Tensor = super()._calculate_rewards(*args, **kwargs)
        self._batch_rewards = rewards  # of all processes
        return rewards

    def _generate_and_score_completions(self, inputs: list[Any]) -> dict[str, Any]:
        # Seeded by the step, so that a resumed run samples what an unbroken one would. vLLM draws from NumPy too.
        process = self.accelerator.process_index
        set_seed(row_seed(self.args.seed, f"process {process}", self.state.global_step) % 2**32)
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        # TRL divides by the sample standard deviation.
        advantages = group_advantages(self._batch_rewards.view(-1, self.num_generations))
        batch["advantages"] = advantages.view(self.accelerator.num_processes, -1)[process]
        return batch

    def _generate_single_turn(self, prompts: list[list[int]], *rest: Any) -> Any:
        """Without vLLM, TRL would sample a process's whole share of a batch in one call."""
        sample = super()._generate_single_turn
        if self.use_vllm:
            return sample(prompts, *rest)
        parts = (prompts[start : start + _ROLLOUT_ROWS] for start in range(0, len(prompts), _ROLLOUT_ROWS))
        return [output for part in parts for output in sample(part, *rest)[0]], None

    def _prepare_inputs(self, inputs: list[Any]) -> dict[str, Any]:
        """As TRL's, without the shuffle that would scatter a group over several updates."""
        parts = self.args.steps_per_generation
        if self._step % parts == 0:
            self._buffered_inputs: list[Any] = split_tensor_dict(self._generate_and_score_completions(inputs), parts)
        part: dict[str, Any] = self._buffered_inputs[self._step % parts]
        return part


def _rollout_arguments(options: GrpoOptions, attempt: Attempt, longest_prompt: int) -> dict[str, Any]:
    sampling = {
        "max_completion_length": options.max_tokens,
        "temperature": options.temperature,
        "top_p": 1.0,
        "top_k": 0,
    }
    if not uses_vllm(attempt.model):
        return sampling
    return sampling | {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": longest_prompt + options.max_tokens,
        "vllm_gpu_memory_utilization": options.rollout_memory,
        "vllm_enable_sleep_mode": visible_gpus() > 0,
        "vllm_importance_sampling_correction": False,  # Eq. 9 has no such weight
    }


def build_trainer(settings: Grpo, harness: Harness) -> tuple[PaperTrainer, Summary]:
    options, attempt, chat = settings.options, harness.attempt, harness.chat
    lengths = [len(chat.prompt(settings.conversation.messages(question))) for question in attempt.rows("questions")]
    fitting = [index for index, length in enumerate(lengths) if length + options.max_tokens <= chat.context]
    if not fitting:
        raise UserError(
            f"No training prompt leaves room for {options.max_tokens} new tokens in a context of {chat.context}. "
            "Lower `grpo.max_tokens`, or raise the student's `context`."
        )
    if settings.smoke:
        places = longest_first([lengths[index] for index in fitting], options.steps * options.batch_size)
    else:
        places = prompt_order(len(fitting), options, settings.seed, harness.processes)
    order = [fitting[place] for place in places]
    used = set(order)
    rows = {
        index: {"prompt": settings.conversation.messages(row), "answer": row["answer"], "aliases": row["aliases"]}
        for index, row in enumerate(attempt.rows("questions"))
        if index in used
    }

    def f1(completion_ids: list[list[int]], answer: list[str], aliases: list[list[str]], **_: Any) -> list[float]:
        parts = [chat.split(tokens, chat.opens_reasoning) for tokens in completion_ids]
        if harness.is_main:  # the latest batch's are published
            shown = zip(answer, parts, strict=True)
            write_samples(attempt, ({"Gold": gold, "Reasoning": part[0], "Reply": part[1]} for gold, part in shown))
        graded = zip(parts, answer, aliases, strict=True)
        return [score(extract_answer(final), gold, others, settings.scorer).f1 for (_, final), gold, others in graded]

    arguments = GRPOConfig(
        **harness.arguments(options.prompts_per_update * options.group_size),
        **_rollout_arguments(options, attempt, max(lengths[index] for index in used)),
        max_steps=options.steps * options.updates_per_batch,
        generation_batch_size=options.batch_size * options.group_size,
        num_generations=options.group_size,
        shuffle_dataset=False,
        loss_type="grpo" if options.average == "sequence" else "dapo",
        epsilon=options.clip,
        beta=options.kl_coefficient,
        use_bias_correction_kl=False,  # the plain k3 estimator
        disable_dropout=True,
        learning_rate=options.learning_rate,
        lr_scheduler_type="constant",
        weight_decay=options.weight_decay,
        max_grad_norm=options.max_grad_norm,
    )
    dataset = Dataset.from_list([rows[index] for index in order])
    trainer = PaperTrainer(harness.load_model(), f1, arguments, train_dataset=dataset, processing_class=chat.tokenizer)
    return trainer, fitted(len(fitting), len(lengths))


def train(settings: Grpo, attempt: Attempt) -> Summary:
    harness = Harness(attempt, settings.options, settings.seed)
    trainer, summary = build_trainer(settings, harness)
    # Rollouts are not saved, so a checkpoint is taken only between batches.
    summary.metrics = harness.train(trainer, save_multiple=settings.options.updates_per_batch)
    return summary
