"""The score command, for outputs made elsewhere."""

import json
from pathlib import Path
from statistics import fmean
from typing import Annotated

from typer import Argument, Option

from mbt_runner.cli.options import Json
from mbt_stages import metrics
from mbt_stages.answers import extract_answer, split_reasoning
from mbt_stages.data_files import read_rows
from mbt_stages.errors import UserError
from mbt_stages.files import Row
from mbt_stages.questions import gold_of, text_of


def _prediction(row: Row) -> str | None:
    if row.get("prediction") is not None:
        return text_of(row["prediction"], "prediction")
    if row.get("response") is not None:
        return extract_answer(split_reasoning(text_of(row["response"], "response"))[1])
    if "prediction" in row or "response" in row:
        return None
    raise ValueError("it has neither a `prediction` (the answer alone) nor a `response` (the whole output)")


def score(
    file: Annotated[Path, Argument(metavar="FILE", help="Rows of `prediction` or `response`, `answer` and `aliases`.")],
    scorer: Annotated[metrics.Scorer, Option(help="The paper's, or a dataset's own.")] = "mbt",
    as_json: Json = False,
) -> None:
    """Score outputs made elsewhere by EM and F1."""
    scores, unanswered = [], 0
    for number, row in enumerate(read_rows(file, file.suffix.lower(), str(file)), 1):
        try:
            prediction, (answer, aliases) = _prediction(row), gold_of(row)
        except ValueError as error:
            raise UserError(f"{file}, row {number}: {error}. Mend or remove the row.") from error
        scores.append(metrics.score(prediction, answer, aliases, scorer))
        unanswered += not prediction
    if not scores:
        raise UserError(f"{file} has no rows. Check the file.")
    em, f1, n = 100 * fmean(s.em for s in scores), 100 * fmean(s.f1 for s in scores), len(scores)
    if as_json:
        print(json.dumps({"em": em, "f1": f1, "no_answer": 100 * unanswered / n, "n": n}))
    else:
        print(f"EM {em:.2f}  F1 {f1:.2f}  No answer {100 * unanswered / n:.2f}  n {n}")
