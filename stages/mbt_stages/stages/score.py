"""Scores evaluation outputs by the metrics that need no model."""

from statistics import fmean

from mbt_stages.answers import extract_answer, is_degenerate
from mbt_stages.attempt import Attempt, Stage
from mbt_stages.files import Row, schema_of, write_parquet
from mbt_stages.metrics import Scorer, mentions_answer, score
from mbt_stages.settings import Settings
from mbt_stages.store import ROWS
from mbt_stages.traces import sentences, trace_and_final
from mbt_stages.work import Summary

_COLUMNS = {"id": str, "prediction": str, "em": float, "f1": float, "tokens": int, "degenerate": bool}
_TRACE_COLUMNS = {"sentences": int, "substring": bool}


class Score(Settings):
    scorer: Scorer


def score_output(output: Row, question: Row, scorer: Scorer) -> Row:
    prediction, (trace, _) = extract_answer(output["final"]), trace_and_final(output)
    em, f1 = score(prediction, question["answer"], question["aliases"], scorer)
    return {
        "id": output["id"],
        "prediction": prediction,
        "em": em,
        "f1": f1,
        "tokens": output["tokens"],
        "degenerate": is_degenerate(output),
        "sentences": len(sentences(trace)),
        "substring": mentions_answer(trace, question["answer"], question["aliases"]),
    }


def run(settings: Score, attempt: Attempt) -> Summary:
    pairs = attempt.with_questions("outputs", ["id", "answer", "aliases"])
    rows = [score_output(output, question, settings.scorer) for question, output in pairs if not output["error"]]
    write_parquet(attempt.output / ROWS, rows, schema_of(_COLUMNS | _TRACE_COLUMNS))
    metrics = {name: 100 * fmean(row[name] for row in rows) for name in ("em", "f1") if rows}
    return Summary(rows=len(rows), metrics=metrics)


STAGE = Stage("score", 2, "plain", Score, run)
