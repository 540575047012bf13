"""Asks a judge whether each extracted answer is correct."""

import json
from collections import Counter

from mbt_stages.answers import extract_answer
from mbt_stages.attempt import Attempt, Stage
from mbt_stages.completing import FailedShare, complete, count_failures
from mbt_stages.engines.interface import Completion, Request, Sampling
from mbt_stages.files import Row, write_parquet
from mbt_stages.prompts import Conversation
from mbt_stages.samples import write_samples
from mbt_stages.settings import Settings, digest
from mbt_stages.store import ROWS, Store
from mbt_stages.work import Summary

VERDICTS = ["correct", "incorrect", "not_attempted"]
VERDICT_SCHEMA = {
    "type": "object",
    "properties": {"verdict": {"type": "string", "enum": VERDICTS}},
    "required": ["verdict"],
    "additionalProperties": False,
}


class Judge(Settings):
    conversation: Conversation
    sampling: Sampling
    max_failed_share: FailedShare


def read_verdict(reply: Completion) -> Row:
    """A reply that cannot be read leaves its row unjudged. It never counts as incorrect."""
    try:
        verdict = json.loads(reply.final)["verdict"]
    except (ValueError, KeyError, TypeError):
        verdict = None
    if verdict in VERDICTS:
        return {"verdict": verdict, "error": None}
    return {"verdict": None, "error": reply.error or "unreadable verdict"}


def _published_verdicts(store: Store, wanted: set[str]) -> dict[str, Row]:
    return {
        row["request"]: row
        for key in sorted(store.finished())
        if key.startswith(f"{STAGE.name}-")
        for row in store.rows(key, ["request", "verdict", "error"])
        if row["verdict"] and row["request"] in wanted
    }


def run(settings: Judge, attempt: Attempt) -> Summary:
    import pyarrow as pa

    outputs = attempt.by_id("outputs", ["final", "error"])
    requests: dict[str, Request] = {}
    rows: list[Row] = []
    for question in attempt.rows("questions"):
        output = outputs[question["id"]]
        if output["error"]:
            continue
        request = None
        if (prediction := extract_answer(output["final"])) is not None:
            messages = settings.conversation.messages(question, prediction=prediction)
            request = digest(STAGE.version, attempt.model, settings.sampling, messages)
            requests[request] = Request(request, messages, seed=0)
        # An output with no answer is incorrect without asking.
        rows.append({"id": question["id"], "request": request, "verdict": "incorrect", "error": None})

    verdicts = _published_verdicts(attempt.store, set(requests))
    new = [request for request in requests.values() if request.id not in verdicts]
    replies = complete(attempt, new, len(new), settings.sampling)
    verdicts |= {request: read_verdict(reply) for request, reply in replies.items()}
    rows = [row | verdicts.get(row["request"], {}) for row in rows]
    failed = count_failures((row["error"] for row in rows), settings.max_failed_share)

    schema = pa.schema(dict.fromkeys(["id", "request", "verdict", "error"], pa.string()))
    write_parquet(attempt.output / ROWS, rows, schema)
    write_samples(
        attempt,
        ({"Prompt": r.messages[-1]["content"], "Verdict": verdicts[r.id]["verdict"]} for r in requests.values()),
    )
    counts = Counter(row["verdict"] for row in rows if row["verdict"])
    return Summary(rows=counts.total(), dropped=failed, metrics={**counts, "requests_sent": len(new)})


STAGE = Stage("judge", 1, "inference", Judge, run)
