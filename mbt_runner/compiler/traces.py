"""The steps that make a cell's training traces: write or import, filter, change."""

from dataclasses import dataclass, replace
from typing import Literal

from mbt_runner.compiler.builder import LONGEST_OUTPUT, Builder, sampling_for
from mbt_runner.compiler.training import sft_step
from mbt_runner.recipes import PRUNINGS, RECIPES
from mbt_runner.spec.cell import Cell
from mbt_runner.spec.functions import split_function
from mbt_runner.spec.models import ModelSpec
from mbt_stages.engines.interface import Sampling
from mbt_stages.model import Weights
from mbt_stages.prompts import Turn
from mbt_stages.stages import generate, prune, select


@dataclass
class TraceSteps:
    builder: Builder
    cell: Cell
    student: Weights
    """Before this cell's training."""

    def build(self) -> str:
        builder, cell, recipe = self.builder, self.cell, self.cell.recipe
        changes, filters = list(recipe.changes), list(filter(split_function, recipe.filters))
        is_rewritten = recipe.skips_rewrite(bool(cell.imported))
        is_finished = recipe.traces == "synthesis" or is_rewritten
        if cell.imported:
            author = cell.name
            traces = builder.imported(f"{cell.name}/import", cell, builder.trace_questions(cell))
        else:
            author, traces = self._written()
        if is_rewritten:
            changes.remove("rewrite")
        # The paper's methods rewrite every draft as it is.
        is_whole = changes[:1] == ["rewrite"] and not (recipe.filters or cell.imported or is_finished)
        if not is_whole:
            traces = self._select(traces, "final" if is_finished else "draft" if cell.rewrites else "own", recipe.keep)
        for function in filters:
            traces = self._custom("filter", function, traces)
        for change in changes:
            if change == "rewrite":
                traces = self._select(self._rewritten(author if is_whole else cell.name, traces), "final", "all")
            else:
                traces = self._pruned(traces) if change in PRUNINGS else self._custom("transform", change, traces)
        for function in recipe.final_filters:
            traces = self._custom("filter", function, traces)
        return traces

    def _inputs(self, **more: str) -> dict[str, str]:
        return {"questions": self.builder.trace_questions(self.cell), **more}

    def _select(
        self, outputs: str, reasoning: Literal["own", "draft", "final"], keep: Literal["all", "exact_match", "wrong"]
    ) -> str:
        settings = select.Select(
            keep=keep,
            reasoning=reasoning,
            scorer=self.builder.spec.scorer if keep != "all" else None,
            drop_leaks=(self.cell.drop_leaks and reasoning == "final") or None,
            or_reasoning=(reasoning == "final" and bool(self.cell.teacher and self.cell.teacher.is_student)) or None,
        )
        name = f"{self.cell.name}/select" + "-drafts" * (reasoning == "draft")
        return self.builder.graph.add(name, select.STAGE, settings, self._inputs(outputs=outputs))

    def _custom(self, use: Literal["filter", "transform"], function: str, traces: str) -> str:
        name = f"{self.cell.name}/{function.rpartition(':')[2]}"
        return self.builder.custom(name, use, function, self._inputs(outputs=traces))

    @property
    def _student_name(self) -> str:
        return self.cell.start.name if self.cell.start else self.cell.name if self.cell.entry.model else self.cell.scale

    def _name(self, usual: str) -> str:
        """For a step of the teacher's, which other rows share unless this one asks something else of it."""
        cell, entry = self.cell, self.cell.entry
        if entry.teacher or entry.phases or entry.prompts:
            return cell.name
        return self._student_name if usual == "teacher" and cell.teacher and cell.teacher.is_student else usual

    def _written(self) -> tuple[str, str]:
        """Who answers the training questions, and the step in which they do."""
        builder, cell, spec = self.builder, self.cell, self.builder.spec
        if cell.recipe.traces in ("synthesis", "teacher"):
            step, prompt = ("synthesize", "synthesize") if cell.recipe.traces == "synthesis" else ("draft", "student")
            return "teacher", self._ask_teacher(f"{self._name('teacher')}/{step}", [builder.user(cell, prompt)])
        author, weights = self._student_name, self.student
        if cell.recipe.traces == "distilled":
            # With the spec's own settings and `data_seed`, so that more seeds or a sweep cost no teacher time.
            distill = replace(
                cell, label="distill", recipe=RECIPES["distill"], seed=spec.data_seed, sft=spec.sft, drop_leaks=False
            )
            traces = TraceSteps(builder, distill, weights).build()
            author, weights = distill.name, sft_step(builder, distill, weights, traces)
        sampling = sampling_for(cell.drafts, cell.student)
        settings = builder.generating(cell, [builder.user(cell, "student")], sampling, spec.data_seed)
        return author, builder.on_model(
            f"{author}/draft", generate.STAGE, settings, self._inputs(), cell.student, weights
        )

    def _rewritten(self, author: str, drafts: str) -> str:
        """One conversation in two steps, because its first turn is the same for every draft."""
        solve, rewrite = (self.builder.user(self.cell, prompt) for prompt in ("solve", "rewrite"))
        if self.cell.recipe.filters or self.cell.imported:  # no solution is paid for that has no draft
            solution = self._ask_teacher(f"{self.cell.name}/solve", [solve], among=drafts)
        else:
            solution = self._ask_teacher(f"{self._name('teacher')}/solve", [solve])
        turns = [solve, Turn(role="assistant", template="{{ solution }}"), rewrite]
        return self._ask_teacher(f"{self._name(author)}/rewrite", turns, solution=solution, draft=drafts)

    def _teacher(self) -> tuple[ModelSpec, Weights | None, Sampling]:
        cell, teacher = self.cell, self.cell.teacher
        assert teacher
        own = teacher.model_dump(include={*Sampling.model_fields}, exclude_none=True, exclude_unset=teacher.is_student)
        if teacher.is_student:
            return cell.student, self.student, sampling_for(Sampling(**cell.drafts.model_dump() | own), cell.student)
        return teacher, None, Sampling(**{"max_tokens": LONGEST_OUTPUT, **own})

    def _ask_teacher(self, name: str, turns: list[Turn], **earlier: str) -> str:
        model, weights, sampling = self._teacher()
        settings = self.builder.generating(self.cell, turns, sampling, self.builder.spec.data_seed)
        return self.builder.on_model(name, generate.STAGE, settings, self._inputs(**earlier), model, weights)

    def _pruned(self, traces: str) -> str:
        builder, cell, spec, inputs = self.builder, self.cell, self.builder.spec, self._inputs(traces=traces)
        by: prune.Tokens | prune.Steps
        if cell.recipe.prune == "tokenskip":
            model, by = cell.tokenskip.model, prune.Tokens(ratios=cell.tokenskip.ratios, seed=spec.data_seed)
        else:
            teacher, weights, _ = self._teacher()
            name, segmented = f"{self._name('teacher')}/segment", self._inputs(outputs=traces)
            inputs["steps"] = builder.judge(name, cell, "segment", teacher, segmented, weights)
            conversation = builder.conversation(cell, [builder.user(cell, "student")])
            model, by = cell.limopro.model, prune.Steps(drop=cell.limopro.drop, conversation=conversation)
        settings = prune.Prune(by=by, max_failed_share=spec.max_failed_share)
        return builder.on_model(f"{cell.name}/prune", prune.STAGE, settings, inputs, model)
