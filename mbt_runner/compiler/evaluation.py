"""The steps that evaluate a cell on a dataset: answer, score, and whichever judgements its metrics need."""

from mbt_runner.compiler.builder import Builder, sampling_for
from mbt_runner.experiment import Evaluation
from mbt_runner.paper.reported import is_papers_split, reported_values
from mbt_runner.report.metrics import rubrics_for
from mbt_runner.spec.cell import Cell
from mbt_runner.spec.schema import Spec
from mbt_stages.model import Weights
from mbt_stages.prompts import Turn
from mbt_stages.rubrics import prompt_name
from mbt_stages.stages import generate, score


def _answering(builder: Builder, cell: Cell) -> generate.Generate:
    turns, ratio = [builder.user(cell, "student")], None
    if cell.recipe.prune == "tokenskip" and cell.tokenskip.ratio < 1:
        turns, ratio = [builder.user_with_ratio(cell)], cell.tokenskip.ratio
    if cell.recipe.system_prompt:
        turns.insert(0, Turn(role="system", template=builder.template(cell, "metacognitive")))
    return builder.generating(cell, turns, sampling_for(cell.decoding, cell.student), cell.seed, ratio)


def must_be_held_out(spec: Spec, dataset: str) -> bool:
    """The paper's own splits are taken as it takes them."""
    train = spec.train and spec.datasets[spec.train]
    return bool(train and spec.overlap == "stop" and not is_papers_split(train, spec.datasets[dataset]))


def evaluate(builder: Builder, cell: Cell, weights: Weights, dataset: str) -> Evaluation:
    spec, name, inputs = builder.spec, f"{cell.name}/{dataset}", {"questions": builder.questions(dataset)}
    answer = builder.on_model(
        f"{name}/answer", generate.STAGE, _answering(builder, cell), inputs, cell.student, weights
    )
    inputs = {**inputs, "outputs": answer}
    scores = builder.graph.add(f"{name}/score", score.STAGE, score.Score(scorer=spec.scorer), inputs)
    judges = {}
    for rubric in rubrics_for(cell.metrics[dataset], has_judge=bool(spec.judge)):
        model = getattr(spec, spec.role_for(rubric))
        judges[rubric] = builder.judge(f"{name}/{prompt_name(rubric)}", cell, rubric, model, inputs)
    own = {
        column: builder.custom(f"{name}/{column}", "metric", metric.function, inputs)
        for column, metric in builder.own_metrics.items()
        if column in cell.metrics[dataset]
    }
    return Evaluation(
        questions=inputs["questions"],
        outputs=answer,
        score=scores,
        judges=judges,
        own=own,
        held_out=bool(weights.step) and must_be_held_out(spec, dataset),
        paper={} if builder.smoke else reported_values(spec, cell, dataset),
    )
