"""The kinds of step that traces, training and evaluation all need."""

from pathlib import Path
from typing import Literal

from mbt_runner import cost
from mbt_runner.capacity import Capacity
from mbt_runner.graph import Graph
from mbt_runner.sources import Sources
from mbt_runner.spec.cells import Cell
from mbt_runner.spec.load import LoadedSpec
from mbt_runner.spec.models import JudgeSpec, ModelSpec
from mbt_stages.attempt import S, Stage
from mbt_stages.engines.interface import Decoding, Sampling
from mbt_stages.model import Loading, Model, Weights
from mbt_stages.prompts import Conversation, Turn
from mbt_stages.rubrics import RubricName, prompt_name
from mbt_stages.stages import generate, import_traces, judge, load

LONGEST_OUTPUT = 32768


def sampling_for(decoding: Decoding, model: ModelSpec) -> Sampling:
    return Sampling(**decoding.model_dump(exclude={"max_tokens"}), max_tokens=model.capped(decoding.max_tokens))


def loaded_as(spec: ModelSpec, weights: Weights) -> Model:
    given = {name: getattr(spec, name) for name in Loading.model_fields}
    given["trust_remote_code"] = spec.trust_remote_code or None  # so that off has one key
    return Model(weights=weights, **given)


class Builder:
    def __init__(self, loaded: LoadedSpec, sources: Sources, capacity: Capacity) -> None:
        self.spec, self.templates, self.sources, self.capacity = loaded.spec, loaded.templates, sources, capacity
        self.smoke = loaded.smoke or None
        self.graph = Graph(prefix="smoke/" if loaded.smoke else "")
        self._loads: dict[str, str] = {}

    def user(self, prompt: str) -> Turn:
        return Turn(role="user", template=self.templates[prompt])

    def user_with_ratio(self) -> Turn:
        """TokenSkip's turn. At a ratio of 1 it is the usual one."""
        student, ratio = self.templates["student"].rstrip(), self.templates["tokenskip"]
        return Turn(role="user", template=f"{student}\n\n{{% if ratio < 1 %}}{ratio}{{% endif %}}")

    def questions(self, dataset: str | None = None) -> str:
        """Of the training data, unless another is named."""
        dataset = dataset or self.spec.train
        assert dataset
        if dataset not in self._loads:
            self._loads[dataset] = self._load(f"data/{dataset}", dataset, {})
        return self._loads[dataset]

    def trace_questions(self, cell: Cell) -> str:
        """Those that a cell's traces are about. Imported ones may cover few, so a smoke run samples among those."""
        if not (self.smoke and cell.imported and self.spec.train):
            return self.questions()
        whole = self._load(f"data/{self.spec.train}/whole", self.spec.train, {}, "whole")
        among = self.imported(f"{cell.name}/import-whole", cell, whole)
        return self._load(f"{cell.name}/questions", self.spec.train, {"among": among})

    def imported(self, name: str, cell: Cell, questions: str) -> str:
        source, whole = cell.imported, not cell.recipe.in_five_phases
        assert source
        settings = import_traces.ImportTraces(
            **dict(self.sources.data(source)),
            column=source.column or ("response" if whole else "trace"),
            keep=source.keep,
            whole_output=whole,
        )
        return self.graph.add(name, import_traces.STAGE, settings, {"questions": questions})

    def _load(
        self, name: str, dataset: str, inputs: dict[str, str], in_smoke: Literal["sample", "whole"] = "sample"
    ) -> str:
        wanted = self.spec.datasets[dataset]
        settings = load.Load(
            **dict(self.sources.data(wanted)),
            limit=wanted.limit,
            seed=self.spec.data_seed if wanted.limit or self.smoke else None,
            smoke=in_smoke if self.smoke else None,
        )
        rows = cost.KNOWN_ROWS.get((wanted.hub or "", wanted.split or ""), cost.UNKNOWN_ROWS)
        if wanted.path:
            rows = Path(wanted.path).stat().st_size // cost.BYTES_A_ROW + 1
        rows = min(rows, wanted.limit or rows, load.SMOKE_ROWS if settings.smoke == "sample" else rows)
        return self.graph.add(name, load.STAGE, settings, inputs, rows=rows)

    def on_model(
        self,
        name: str,
        stage: Stage[S],
        settings: S,
        inputs: dict[str, str],
        model: ModelSpec,
        weights: Weights | None = None,
    ) -> str:
        """A step that runs a model without training it."""
        weights = weights or self.sources.weights(model)
        size = self.capacity.for_generation(weights.size, model.gpus)
        gathers = isinstance(model, JudgeSpec)  # the teacher is one too
        replicas = model.replicas if stage.kind == "inference" else 1
        loaded = loaded_as(model, weights)
        return self.graph.add(name, stage, settings, inputs, loaded, size, gathers=gathers, replicas=replicas)

    def generating(self, conversation: Conversation, sampling: Sampling, seed: int) -> generate.Generate:
        share = self.spec.max_failed_share
        return generate.Generate(conversation=conversation, sampling=sampling, seed=seed, max_failed_share=share)

    def judge(self, name: str, rubric: RubricName, model: JudgeSpec, inputs: dict[str, str]) -> str:
        sampling = Sampling(
            max_tokens=model.max_tokens or LONGEST_OUTPUT,
            temperature=0.0,
            top_p=1.0,
            top_k=0,
            reasoning_effort=model.reasoning_effort,
        )
        settings = judge.Judge(
            rubric=rubric,
            conversation=Conversation.of(self.user(prompt_name(rubric))),
            sampling=sampling,
            max_failed_share=self.spec.max_failed_share,
            smoke=self.smoke,
        )
        return self.on_model(name, judge.STAGE, settings, inputs, model)
