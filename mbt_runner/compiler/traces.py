"""The steps that make a cell's training traces: write or import, rewrite, select, prune."""

from dataclasses import replace

from mbt_runner.compiler.builder import LONGEST_OUTPUT, Builder, sampling_for
from mbt_runner.compiler.training import sft_step
from mbt_runner.recipes import RECIPES
from mbt_runner.spec.cells import Cell
from mbt_stages.engines.interface import Sampling
from mbt_stages.prompts import Conversation, Turn
from mbt_stages.stages import generate, prune, select


def traces_for(builder: Builder, cell: Cell) -> str:
    recipe = cell.recipe
    settings = select.Select(
        keep=recipe.keep,
        reasoning="final" if recipe.in_five_phases else "own",
        scorer=builder.spec.scorer if recipe.keep == "exact_match" else None,
        drop_leaks=cell.drop_leaks or None,
    )
    questions = builder.trace_questions(cell)
    outputs = builder.imported(f"{cell.name}/import", cell, questions) if cell.imported else _written(builder, cell)
    inputs = {"questions": questions, "outputs": outputs}
    selected = builder.graph.add(f"{cell.name}/select", select.STAGE, settings, inputs)
    return _pruned(builder, cell, selected) if recipe.prune else selected


def _written(builder: Builder, cell: Cell) -> str:
    if cell.recipe.traces == "synthesis":
        return _ask_teacher(builder, "teacher/synthesize", [builder.user("synthesize")])
    author, draft = _draft(builder, cell)
    if not cell.recipe.rewrite:
        return draft
    # One conversation in two steps, because its first turn is the same for every draft.
    solution = _ask_teacher(builder, "teacher/solve", [builder.user("solve")])
    turns = [builder.user("solve"), Turn(role="assistant", template="{{ solution }}"), builder.user("rewrite")]
    return _ask_teacher(builder, f"{author}/rewrite", turns, solution=solution, draft=draft)


def _draft(builder: Builder, cell: Cell) -> tuple[str, str]:
    """Who answers the training questions, and the step in which they do."""
    spec, author, weights = builder.spec, cell.scale, None
    if cell.recipe.traces == "teacher":
        return "teacher", _ask_teacher(builder, "teacher/draft", [builder.user("student")])
    if cell.recipe.traces == "distilled":
        # With the spec's own settings and `data_seed`, so that more seeds or a sweep cost no teacher time.
        distill = replace(
            cell, label="distill", recipe=RECIPES["distill"], seed=spec.data_seed, sft=spec.sft, drop_leaks=False
        )
        author, weights = distill.name, sft_step(builder, distill, traces_for(builder, distill))
    student = spec.students[cell.scale]
    conversation = Conversation.of(builder.user("student"))
    settings = builder.generating(conversation, sampling_for(cell.drafts, student), spec.data_seed)
    inputs = {"questions": builder.questions()}
    return author, builder.on_model(f"{author}/draft", generate.STAGE, settings, inputs, student, weights)


def _ask_teacher(builder: Builder, name: str, turns: list[Turn], **earlier: str) -> str:
    teacher = builder.spec.teacher
    assert teacher
    sampling = Sampling(
        max_tokens=teacher.max_tokens or LONGEST_OUTPUT,
        **teacher.model_dump(include={"temperature", "top_p", "top_k", "reasoning_effort"}),
    )
    settings = builder.generating(Conversation.of(*turns), sampling, builder.spec.data_seed)
    return builder.on_model(name, generate.STAGE, settings, {"questions": builder.questions(), **earlier}, teacher)


def _pruned(builder: Builder, cell: Cell, traces: str) -> str:
    spec, inputs = builder.spec, {"questions": builder.trace_questions(cell), "traces": traces}
    by: prune.Tokens | prune.Steps
    if cell.recipe.prune == "tokenskip":
        model, by = cell.tokenskip.model, prune.Tokens(ratios=cell.tokenskip.ratios, seed=spec.data_seed)
    else:
        assert spec.teacher
        segmented = {"questions": inputs["questions"], "outputs": traces}
        inputs["steps"] = builder.judge("teacher/segment", "segment", spec.teacher, segmented)
        conversation = Conversation.of(builder.user("student"))
        model, by = cell.limopro.model, prune.Steps(drop=cell.limopro.drop, conversation=conversation)
    settings = prune.Prune(by=by, max_failed_share=spec.max_failed_share)
    return builder.on_model(f"{cell.name}/prune", prune.STAGE, settings, inputs, model)
