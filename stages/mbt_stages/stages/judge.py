"""Asks a model about each output, by one rubric, with its reply constrained to that rubric's form."""

from collections import Counter

from mbt_stages.answers import is_degenerate
from mbt_stages.attempt import Attempt, Stage
from mbt_stages.completing import FailedShare, complete, count_failures, tokens_used
from mbt_stages.engines.interface import PROMPT_TOO_LONG, UNREADABLE, Completion, Request, Sampling
from mbt_stages.files import Row, schema_of, write_parquet
from mbt_stages.prompts import Conversation
from mbt_stages.rubrics import RUBRICS, Query, RubricName, mqi_rubric
from mbt_stages.samples import write_samples
from mbt_stages.settings import Settings, digest
from mbt_stages.store import ROWS, Store
from mbt_stages.work import Summary

_TOO_LONG = f"{PROMPT_TOO_LONG} for the judge"
_CUT_OFF = "verdict cut off"


class Judge(Settings):
    rubric: RubricName
    conversation: Conversation
    sampling: Sampling
    max_failed_share: FailedShare
    phases: list[int] | None = None
    """For MQI: the number of each."""
    smoke: bool | None = None
    """Keeps a smoke run's verdicts from being copied into a real one."""


def read_reply(reply: Completion, query: Query) -> Row:
    """A reply that cannot be read leaves its row unjudged. It never counts as a 0."""
    if reply.error:
        return {"error": _TOO_LONG if reply.error == PROMPT_TOO_LONG else reply.error}
    if (verdict := query.form.parse(reply.final)) is None:
        return {"error": _CUT_OFF if reply.cut_off else UNREADABLE, "reply": reply.final}
    return {**query.read(verdict), "reply": reply.final}


def _published_replies(store: Store, wanted: list[str]) -> dict[str, Completion]:
    """Unreadable ones too: at temperature 0 the same request would fail again, and those cost most."""
    import pyarrow as pa
    import pyarrow.dataset as ds

    files = [str(store.step(key) / ROWS) for key in sorted(store.finished()) if key.startswith(f"{STAGE.name}-")]
    matching = ds.field("request").isin(pa.array(wanted, pa.string())) & ds.field("reply").is_valid()
    found = ds.dataset(files, schema=schema_of({"request": str, "reply": str, "error": str})).to_table(filter=matching)
    return {
        row["request"]: Completion(row["request"], final=row["reply"], cut_off=row["error"] == _CUT_OFF)
        for row in found.to_pylist()
    }


def run(settings: Judge, attempt: Attempt) -> Summary:
    rubric = mqi_rubric(settings.phases) if settings.phases else RUBRICS[settings.rubric]
    judge = digest(STAGE.version, attempt.model, settings.sampling, settings.smoke)
    requests: dict[str, Request] = {}
    rows: list[Row] = []
    queries: list[tuple[Row, Query]] = []
    left_out: Counter[str] = Counter()
    for question, output in attempt.with_questions("outputs"):
        if output.get("error"):
            continue
        if isinstance(asked := rubric.ask(output), str):
            left_out[asked] += 1
            continue
        rows.append({"id": output["id"], "degenerate": is_degenerate(output)})
        if isinstance(asked, Query):
            messages, schema = settings.conversation.messages(question, **asked.variables), asked.form.schema
            request = rows[-1]["request"] = digest(judge, messages, schema)
            requests[request] = Request(request, messages, seed=0, json_schema=schema)
            queries.append((rows[-1], asked))
        else:
            rows[-1] |= asked

    published = _published_replies(attempt.store, list(requests))
    new = requests.keys() - published.keys()
    replies = complete(attempt, requests.values(), requests.keys(), settings.sampling, published)
    for row, query in queries:
        row |= read_reply(replies[row["request"]], query)
    # A degenerate output fills a context by definition, so it says nothing about whether this step is broken.
    counted = [row for row in rows if not row["degenerate"]]
    unread = [reply for row in counted if "error" in row and not (reply := replies[row["request"]]).error]
    example = f" One reply ended {(unread[0].reasoning + unread[0].final)[-200:]!r}." if unread else ""
    count_failures((row.get("error") for row in counted), settings.max_failed_share, example)
    failed = Counter(row["error"] for row in rows if "error" in row)

    columns = {"id": str, **rubric.columns, "request": str, "reply": str, "error": str}
    write_parquet(attempt.output / ROWS, rows, schema_of(columns))
    write_samples(
        attempt, ({"Prompt": r.messages[-1]["content"], "Verdict": replies[r.id].final} for r in requests.values())
    )
    counts = Counter(row["verdict"] for row in rows if "verdict" in row)
    metrics = {**counts, "requests_sent": len(new), "requests_saved": len(queries) - len(new)}
    metrics |= tokens_used(replies.values())
    return Summary(rows=len(rows) - failed.total(), dropped=left_out + failed, metrics=metrics)


STAGE = Stage("judge", 2, "inference", Judge, run)
