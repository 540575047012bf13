"""The kinds of step that traces, training and evaluation all need."""

from pathlib import Path
from typing import Literal

from mbt_runner import cost
from mbt_runner.capacity import Capacity
from mbt_runner.graph import Graph
from mbt_runner.sources import Sources
from mbt_runner.spec.cell import Cell
from mbt_runner.spec.load import LoadedSpec
from mbt_runner.spec.models import JudgeSpec, ModelSpec
from mbt_stages.attempt import S, Stage
from mbt_stages.engines.interface import Decoding, Sampling
from mbt_stages.model import Endpoint, Loading, Model, Weights
from mbt_stages.prompts import Conversation, Turn
from mbt_stages.rubrics import RubricName, prompt_name
from mbt_stages.stages import custom, generate, import_traces, judge, load

LONGEST_OUTPUT = 32768
_SERVED_VERDICT = 8192
"""Providers count the cap against their rate limits."""


def sampling_for(decoding: Decoding, model: ModelSpec) -> Sampling:
    return Sampling(**decoding.model_dump(exclude={"max_tokens"}), max_tokens=model.capped(decoding.max_tokens))


def loaded_as(spec: ModelSpec, weights: Weights) -> Model:
    if spec.endpoint:
        url, own = (
            spec.endpoint.rstrip("/"),
            spec.model_dump(include={"model", "request", "api_key_env", "concurrency"}),
        )
        return Model(weights=weights, endpoint=Endpoint(url=url, version=spec.revision or url, **own))
    given = {name: getattr(spec, name) for name in Loading.model_fields}
    given["trust_remote_code"] = spec.trust_remote_code or None  # so that off has one key
    return Model(weights=weights, **given)


class Builder:
    def __init__(self, loaded: LoadedSpec, sources: Sources, capacity: Capacity) -> None:
        self.spec, self.templates, self.sources, self.capacity = loaded.spec, loaded.templates, sources, capacity
        self.smoke, self.own_metrics = loaded.smoke or None, loaded.own_metrics
        self._evaluated = sorted({dataset for part in loaded.parts for dataset in part.evaluate})
        self.graph = Graph(prefix="smoke/" if loaded.smoke else "")
        self._loads: dict[str | None, str] = {}

    def template(self, cell: Cell, prompt: str) -> str:
        return self.templates[prompt, getattr(cell.prompts, prompt)]

    def user(self, cell: Cell, prompt: str) -> Turn:
        return Turn(role="user", template=self.template(cell, prompt))

    def user_with_ratio(self, cell: Cell) -> Turn:
        """TokenSkip's turn. At a ratio of 1 it is the usual one."""
        student, ratio = self.template(cell, "student").rstrip(), self.template(cell, "tokenskip")
        return Turn(role="user", template=f"{student}\n\n{{% if ratio < 1 %}}{ratio}{{% endif %}}")

    def conversation(self, cell: Cell, turns: list[Turn], ratio: float | None = None) -> Conversation:
        return Conversation.of(*turns, phases=cell.phases, ratio=ratio)

    def questions(self, dataset: str | None = None) -> str:
        """Of the training data, unless another is named."""
        if dataset not in self._loads:
            name = dataset or self.spec.train
            assert name
            self._loads[dataset] = self._load(f"data/{name}", name, {} if dataset else self._held_out())
        return self._loads[dataset]

    def _held_out(self) -> dict[str, str]:
        """As inputs of the step that loads the training data."""
        keys = {self.questions(name) for name in self._evaluated} if self.spec.overlap == "drop" else ()
        return {f"{load.WITHOUT}{place}": key for place, key in enumerate(sorted(keys))}

    def trace_questions(self, cell: Cell) -> str:
        """Those that a cell's traces are about. Imported ones may cover few, so a smoke run samples among those."""
        if not (self.smoke and cell.imported and self.spec.train):
            return self.questions()
        whole = self._load(f"data/{self.spec.train}/whole", self.spec.train, {}, "whole")
        among = self.imported(f"{cell.name}/import-whole", cell, whole)
        return self._load(f"{cell.name}/questions", self.spec.train, {"among": among, **self._held_out()})

    def imported(self, name: str, cell: Cell, questions: str) -> str:
        source, whole = cell.imported, cell.recipe.traces == "file" or not cell.recipe.in_five_phases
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
            columns=wanted.columns,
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
        loaded = loaded_as(model, weights)
        if model.endpoint:
            return self.graph.add(name, stage, settings, inputs, loaded)
        size = self.capacity.for_generation(weights.size, model.gpus)
        gathers = isinstance(model, JudgeSpec)  # the teacher is one too
        replicas = model.replicas if stage.kind == "inference" else 1
        return self.graph.add(name, stage, settings, inputs, loaded, size, gathers=gathers, replicas=replicas)

    def generating(
        self, cell: Cell, turns: list[Turn], sampling: Sampling, seed: int, ratio: float | None = None
    ) -> generate.Generate:
        conversation, share = self.conversation(cell, turns, ratio), self.spec.max_failed_share
        return generate.Generate(conversation=conversation, sampling=sampling, seed=seed, max_failed_share=share)

    def judge(
        self,
        name: str,
        cell: Cell,
        rubric: RubricName,
        model: ModelSpec,
        inputs: dict[str, str],
        weights: Weights | None = None,
    ) -> str:
        sampling = Sampling(
            max_tokens=model.max_tokens or (_SERVED_VERDICT if model.endpoint else LONGEST_OUTPUT),
            temperature=0.0,
            top_p=1.0,
            top_k=0,
            reasoning_effort=model.reasoning_effort if isinstance(model, JudgeSpec) else None,
        )
        settings = judge.Judge(
            rubric=rubric,
            conversation=self.conversation(cell, [self.user(cell, prompt_name(rubric))]),
            sampling=sampling,
            max_failed_share=self.spec.max_failed_share,
            phases=[phase.number for phase in cell.phases] if rubric == "mqi" else None,
            smoke=self.smoke,
        )
        return self.on_model(name, judge.STAGE, settings, inputs, model, weights)

    def custom(
        self, name: str, use: Literal["filter", "transform", "metric"], function: str, inputs: dict[str, str]
    ) -> str:
        settings = custom.Custom(use=use, code=self.sources.code(function), scorer=self.spec.scorer)
        return self.graph.add(name, custom.STAGE, settings, inputs)
