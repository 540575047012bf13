"""The steps that evaluate a cell on a dataset: answer, score, and whichever judgements its metrics need."""

from mbt_runner.compiler.builder import Builder, sampling_for
from mbt_runner.experiment import Evaluation
from mbt_runner.paper.reported import reported_values
from mbt_runner.report.metrics import rubrics_for
from mbt_runner.spec.cells import Cell
from mbt_stages.model import Weights
from mbt_stages.prompts import Conversation, Turn
from mbt_stages.rubrics import prompt_name
from mbt_stages.stages import generate, score


def _conversation(builder: Builder, cell: Cell) -> Conversation:
    if cell.recipe.prune == "tokenskip" and cell.tokenskip.ratio < 1:
        return Conversation.of(builder.user_with_ratio(), ratio=cell.tokenskip.ratio)
    system = [Turn(role="system", template=builder.templates["metacognitive"])] if cell.recipe.system_prompt else []
    return Conversation.of(*system, builder.user("student"))


def evaluate(builder: Builder, cell: Cell, weights: Weights, dataset: str) -> Evaluation:
    spec, name, questions = builder.spec, f"{cell.name}/{dataset}", builder.questions(dataset)
    student = spec.students[cell.scale]
    answering = builder.generating(_conversation(builder, cell), sampling_for(cell.decoding, student), cell.seed)
    outputs = builder.on_model(f"{name}/answer", generate.STAGE, answering, {"questions": questions}, student, weights)
    inputs = {"questions": questions, "outputs": outputs}
    scores = builder.graph.add(f"{name}/score", score.STAGE, score.Score(scorer=spec.scorer), inputs)
    judges = {}
    for rubric in rubrics_for(cell.metrics[dataset], has_judge=bool(spec.judge)):
        model = getattr(spec, spec.role_for(rubric))
        judges[rubric] = builder.judge(f"{name}/{prompt_name(rubric)}", rubric, model, inputs)
    paper = {} if builder.smoke else reported_values(spec, cell, dataset)
    return Evaluation(questions=questions, outputs=outputs, score=scores, judges=judges, paper=paper)
