"""Expands each cell's recipe into steps."""

from pathlib import Path
from typing import Any

from mbt_runner.capacity import Capacity
from mbt_runner.experiment import CellRecord, Evaluation, Experiment
from mbt_runner.graph import Graph
from mbt_runner.recipes import RECIPES
from mbt_runner.sources import Sources
from mbt_runner.spec.cells import Cell, sections_used
from mbt_runner.spec.load import LoadedSpec
from mbt_runner.spec.schema import ModelSpec
from mbt_stages.engines.interface import Decoding, Sampling
from mbt_stages.model import Loading, Model, Weights
from mbt_stages.prompts import Conversation, Turn
from mbt_stages.settings import digest
from mbt_stages.stages import generate, grpo, judge, load, score, select, sft

_TEACHER_TOKENS = 32768
_JUDGE_TOKENS = 8192  # a verdict takes a dozen, but gpt-oss reasons first


def spec_digest(loaded: LoadedSpec) -> str:
    """Changes when the spec says something else, and not when its folder moves."""

    def without_folders(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_folders(item) for key, item in value.items()}
        return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value

    said = loaded.spec.model_dump(mode="json", exclude={"runtime"}, exclude_unset=True)
    return digest(without_folders(said), loaded.templates)


def compile_spec(loaded: LoadedSpec, cells: list[Cell], sources: Sources, capacity: Capacity) -> Experiment:
    compiler = _Compiler(loaded, sources, capacity)
    return Experiment(
        name=loaded.spec.name,
        spec_digest=spec_digest(loaded),
        datasets=loaded.spec.evaluate,
        metrics=loaded.spec.columns,
        cells=[compiler.cell(cell) for cell in cells],
        steps=compiler.graph.steps,
    )


def _sampling(decoding: Decoding, model: ModelSpec) -> Sampling:
    max_tokens = min(decoding.max_tokens, model.max_tokens or decoding.max_tokens)
    return Sampling(**decoding.model_dump(exclude={"max_tokens"}), max_tokens=max_tokens)


class _Compiler:
    def __init__(self, loaded: LoadedSpec, sources: Sources, capacity: Capacity) -> None:
        self._spec, self._templates, self._sources, self._capacity = loaded.spec, loaded.templates, sources, capacity
        self.graph = Graph()

    def cell(self, cell: Cell) -> CellRecord:
        student = self._spec.students[cell.scale]
        name = f"{cell.scale}/{cell.label}" + (f"/seed{cell.seed}" if cell.seed else "")
        weights = self._sources.weights(student)
        if cell.recipe.traces:
            weights = self._sft(name, cell, student, weights)
        if cell.recipe.grpo:
            weights = self._grpo(name, cell, student, weights)
        evaluations = {data: self._evaluate(name, cell, student, weights, data) for data in self._spec.evaluate}
        ends = [key for evaluation in evaluations.values() for key in (evaluation.score, evaluation.judge) if key]
        return CellRecord(
            scale=cell.scale,
            method=cell.label,
            seed=cell.seed,
            is_base=cell.recipe == RECIPES["base"],
            params=self._params(cell),
            steps=self.graph.with_ancestors(ends),
            checkpoint=weights.step,
            evaluations=evaluations,
        )

    def _params(self, cell: Cell) -> dict[str, Any]:
        spec, recipe = self._spec, cell.recipe
        return {
            "scale": cell.scale,
            "method": cell.label,
            "seed": cell.seed,
            "formulation": ("r" if recipe.rewrite else "s") if recipe.uses_teacher else None,
            "student": spec.students[cell.scale].model,
            "teacher": spec.teacher.model if spec.teacher and recipe.uses_teacher else None,
            "judge": spec.judge.model if spec.judge and spec.is_judged else None,
            "train": spec.train if recipe.trains else None,
            **{section: getattr(cell, section).model_dump() for section in sections_used(recipe)},
        }

    # Data and traces

    def _questions(self, dataset: str | None) -> str:
        assert dataset
        settings = self._sources.dataset(self._spec.datasets[dataset], self._spec.data_seed)
        return self.graph.add(f"data/{dataset}", load.STAGE, settings, {})

    def _generate(
        self,
        name: str,
        model: ModelSpec,
        weights: Weights,
        turns: list[Turn],
        sampling: Sampling,
        seed: int,
        inputs: dict[str, str],
    ) -> str:
        settings = generate.Generate(
            conversation=Conversation.of(*turns),
            sampling=sampling,
            seed=seed,
            max_failed_share=self._spec.max_failed_share,
        )
        gpus = self._capacity.for_generation(weights.size, model.gpus)
        is_teacher = model is self._spec.teacher
        return self.graph.add(name, generate.STAGE, settings, inputs, _model(model, weights), gpus, gathers=is_teacher)

    def _ask_teacher(self, name: str, turns: list[Turn], **earlier: str) -> str:
        teacher = self._spec.teacher
        assert teacher
        sampling = Sampling(
            max_tokens=teacher.max_tokens or _TEACHER_TOKENS,
            **teacher.model_dump(include={"temperature", "top_p", "top_k", "reasoning_effort"}),
        )
        inputs = {"questions": self._questions(self._spec.train), **earlier}
        return self._generate(
            name, teacher, self._sources.weights(teacher), turns, sampling, self._spec.data_seed, inputs
        )

    def _traces(self, name: str, cell: Cell, student: ModelSpec, weights: Weights) -> str:
        recipe, inputs = cell.recipe, {"questions": self._questions(self._spec.train)}
        if recipe.traces == "synthesis":
            outputs = self._ask_teacher("teacher/synthesize", [self._user("synthesize")])
        else:
            turns, sampling = [self._user("student")], _sampling(cell.drafts, student)
            outputs = self._generate(
                f"{cell.scale}/draft", student, weights, turns, sampling, self._spec.data_seed, inputs
            )
        if recipe.rewrite:
            # One conversation in two steps, because its first turn is the same for every student.
            solution = self._ask_teacher("teacher/solve", [self._user("solve")])
            turns = [self._user("solve"), Turn(role="assistant", template="{{ solution }}"), self._user("rewrite")]
            outputs = self._ask_teacher(f"{cell.scale}/rewrite", turns, solution=solution, draft=outputs)
        settings = select.Select(
            keep=recipe.keep,
            reasoning="final" if recipe.uses_teacher else "own",
            scorer=self._spec.scorer if recipe.keep == "exact_match" else None,
        )
        return self.graph.add(f"{name}/select", select.STAGE, settings, {**inputs, "outputs": outputs})

    # Training

    def _sft(self, name: str, cell: Cell, student: ModelSpec, weights: Weights) -> Weights:
        inputs = {"questions": self._questions(self._spec.train), "traces": self._traces(name, cell, student, weights)}
        settings = sft.Sft(options=cell.sft, conversation=Conversation.of(self._user("student")), seed=cell.seed)
        gpus = self._capacity.for_training(weights.size, cell.sft.batch_size, cell.sft.gpus)
        key = self.graph.add(f"{name}/sft", sft.STAGE, settings, inputs, _trainable(student, weights), gpus)
        return Weights(name=self.graph.steps[key].name, size=weights.size, step=key)

    def _grpo(self, name: str, cell: Cell, student: ModelSpec, weights: Weights) -> Weights:
        options = cell.grpo.model_copy(update={"max_tokens": min(cell.grpo.max_tokens, student.max_tokens or 2**31)})
        conversation = Conversation.of(self._user("student"))
        settings = grpo.Grpo(options=options, conversation=conversation, scorer=self._spec.scorer, seed=cell.seed)
        gpus = self._capacity.for_training(weights.size, options.prompts_per_update, options.gpus)
        inputs = {"questions": self._questions(self._spec.train)}
        key = self.graph.add(f"{name}/grpo", grpo.STAGE, settings, inputs, _trainable(student, weights), gpus)
        return Weights(name=self.graph.steps[key].name, size=weights.size, step=key)

    # Evaluation

    def _evaluate(self, name: str, cell: Cell, student: ModelSpec, weights: Weights, dataset: str) -> Evaluation:
        name, inputs = f"{name}/{dataset}", {"questions": self._questions(dataset)}
        system = [Turn(role="system", template=self._templates["metacognitive"])] if cell.recipe.system_prompt else []
        turns, sampling = [*system, self._user("student")], _sampling(cell.decoding, student)
        outputs = self._generate(f"{name}/answer", student, weights, turns, sampling, cell.seed, inputs)
        inputs = {**inputs, "outputs": outputs}
        return Evaluation(
            outputs=outputs,
            score=self.graph.add(f"{name}/score", score.STAGE, score.Score(scorer=self._spec.scorer), inputs),
            judge=self._judge(f"{name}/judge", inputs) if self._spec.is_judged else None,
        )

    def _judge(self, name: str, inputs: dict[str, str]) -> str:
        model = self._spec.judge
        assert model
        sampling = Sampling(
            max_tokens=model.max_tokens or _JUDGE_TOKENS,
            temperature=0.0,
            top_p=1.0,
            top_k=0,
            reasoning_effort=model.reasoning_effort,
            json_schema=judge.VERDICT_SCHEMA,
        )
        conversation = Conversation.of(self._user("judge"))
        settings = judge.Judge(
            conversation=conversation, sampling=sampling, max_failed_share=self._spec.max_failed_share
        )
        weights = self._sources.weights(model)
        gpus = self._capacity.for_generation(weights.size, model.gpus)
        return self.graph.add(name, judge.STAGE, settings, inputs, _model(model, weights), gpus, gathers=True)

    def _user(self, prompt: str) -> Turn:
        return Turn(role="user", template=self._templates[prompt])


def _model(spec: ModelSpec, weights: Weights) -> Model:
    return Model(weights=weights, **{name: getattr(spec, name) for name in Loading.model_fields})


def _trainable(spec: ModelSpec, weights: Weights) -> Model:
    return _model(spec, weights).model_copy(update={"quantization": None})
