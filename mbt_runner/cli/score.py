"""The score command, for outputs made elsewhere."""

import json
from pathlib import Path
from statistics import fmean
from typing import Annotated

from typer import Argument, Option

from mbt_runner.cli.options import Json
from mbt_stages import metrics
from mbt_stages.answers import extract_answer, split_reasoning
from mbt_stages.data.questions import gold_of
from mbt_stages.data.records import format_of, read_records
from mbt_stages.data.values import text_of
from mbt_stages.errors import UserError
from mbt_stages.files import Row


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
    for record in read_records(file, format_of(file.name), str(file)):
        try:
            prediction = _prediction(record.fields)
            answer, aliases = gold_of(record.fields, ["answer"], ["aliases", "answer_aliases"])
        except ValueError as error:
            raise UserError(f"{record.place}: {error}. Mend or remove the row.") from error
        scores.append(metrics.score(prediction, answer, aliases, scorer))
        unanswered += not prediction
    if not scores:
        raise UserError(f"{file} has no rows. Check the file.")
    em, f1, n = 100 * fmean(s.em for s in scores), 100 * fmean(s.f1 for s in scores), len(scores)
    if as_json:
        print(json.dumps({"em": em, "f1": f1, "no_answer": 100 * unanswered / n, "n": n}))
    else:
        print(f"EM {em:.2f}  F1 {f1:.2f}  No answer {100 * unanswered / n:.2f}  n {n}")
