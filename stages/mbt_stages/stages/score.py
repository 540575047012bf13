"""Scores evaluation outputs by the metrics that need no model."""

from statistics import fmean

from mbt_stages.answers import extract_answer
from mbt_stages.attempt import Attempt, Stage
from mbt_stages.files import Row, write_parquet
from mbt_stages.metrics import Scorer, score
from mbt_stages.settings import Settings
from mbt_stages.store import ROWS
from mbt_stages.work import Summary


class Score(Settings):
    scorer: Scorer


def score_output(output: Row, question: Row, scorer: Scorer) -> Row:
    prediction = extract_answer(output["final"])
    em, f1 = score(prediction, question["answer"], question["aliases"], scorer)
    return {
        "id": output["id"],
        "prediction": prediction,
        "em": em,
        "f1": f1,
        "tokens": output["tokens"],
        "degenerate": output["cut_off"] and prediction is None,
    }


def run(settings: Score, attempt: Attempt) -> Summary:
    import pyarrow as pa

    questions = attempt.by_id("questions", ["answer", "aliases"])
    outputs = attempt.rows("outputs", ["id", "final", "cut_off", "tokens", "error"])
    rows = [score_output(output, questions[output["id"]], settings.scorer) for output in outputs if not output["error"]]
    text, number = pa.string(), pa.float64()
    schema = pa.schema(
        {"id": text, "prediction": text, "em": number, "f1": number, "tokens": pa.int32(), "degenerate": pa.bool_()}
    )
    write_parquet(attempt.output / ROWS, rows, schema)
    metrics = {name: 100 * fmean(row[name] for row in rows) for name in ("em", "f1") if rows}
    return Summary(rows=len(rows), metrics=metrics)


STAGE = Stage("score", 1, "plain", Score, run)
