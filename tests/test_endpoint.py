"""A teacher at an endpoint that fails. test_engines.py has one that works."""

import json
import time
from collections import Counter
from email.utils import formatdate
from itertools import count

import pytest

from endpoint import answer, refusal, serving
from mbt_k8s.site import ApiKey, Site
from mbt_runner.lab import Lab
from mbt_runner.manifests import manifest
from mbt_runner.prepare import prepared
from mbt_runner.ready import downstream
from mbt_runner.schedule import Situation, next_jobs, simulate, worth_resizing
from mbt_stages.engines.throttle import asked_to_wait
from mbt_stages.errors import UserError
from mbt_stages.files import read_lines
from mbt_stages.store import Store
from support import EIGHT_GPUS, SPECS, Bench, compiled, compiled_for, mbt_run

KEY, STEP = "sk-not-a-real-key", "teacher/synthesize"
CUT_STREAM = (200, b'data: {"choices": [{"delta": {"content": "Half a"}}]}\n\n', {})
HOSTED = SPECS / "examples/hosted-teacher.yaml"


@pytest.fixture
def server(toy_spec, tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    monkeypatch.setattr("mbt_stages.engines.endpoint_client.FIRST_WAIT_SECONDS", 0.002)
    monkeypatch.setattr("mbt_stages.engines.endpoint_client.PATIENCE_SECONDS", 1.5)
    monkeypatch.setattr("mbt_stages.stages.check._PROBE_SECONDS", 0.2)
    (tmp_path / "teacher.jinja").write_text("{{ question }}")
    with serving() as made:
        teacher = f"teacher={{model: big, endpoint: '{made.url}/', api_key_env: LAB_KEY, concurrency: 4}}"
        made.settings = [teacher, f"prompts.synthesize={tmp_path}/teacher.jinja"]

        def run(reply, *settings):
            made.reply = reply
            bench = Bench(tmp_path / "store", toy_spec, *made.settings, *settings)
            return bench.run(bench.step(STEP).key)

        made.run = run
        yield made


def row(body):
    return body["messages"][-1]["content"].count("no ")


def errors(bench):
    return Counter(found["error"] for found in bench.rows(STEP))


def test_no_more_run_at_once_than_asked_and_the_report_has_the_tokens(server):
    bench = server.run(lambda _: time.sleep(0.05) or answer("trace", reasoning_content="hidden"))
    assert [(found["reasoning"], found["final"]) for found in bench.rows(STEP)] == [("hidden", "trace")] * 16
    assert (server.most, {key for _, key, _ in server.asked}) == (4, {f"Bearer {KEY}"})
    assert set(server.asked[0][2]) == {
        "model",
        "messages",
        "seed",
        "temperature",
        "top_p",
        "max_tokens",
        "stream",
        "stream_options",
    }
    assert (
        "big used 112 prompt and 48 output tokens, in the steps that have finished" in bench.report().results[0].notes
    )


def test_no_key_is_sent_unless_the_spec_names_one(server):
    server.run(lambda _: answer(), "teacher.api_key_env=null")
    assert {key for _, key, _ in server.asked} == {None}


def test_a_rate_limit_pauses_every_request_for_as_long_as_the_server_asks(server):
    limited = []

    def reply(body):
        if row(body) == 5 and not limited:
            limited.append(time.monotonic())
            return refusal(429, retry_after="1")
        return time.sleep(0.1) or answer()

    assert errors(server.run(reply)) == {None: 16}
    assert [at for at, *_ in server.asked if 0.09 < at - limited[0] < 1] == []


def test_a_server_that_takes_few_at_once_is_soon_sent_few(server):
    def reply(_):
        return refusal(429, retry_after_ms="20") if server.flying > 1 else time.sleep(0.02) or answer()

    assert errors(server.run(reply, "teacher.concurrency=16")) == {None: 16}
    assert len(server.asked) < 80


def test_a_wait_may_be_given_as_a_date():
    assert asked_to_wait({"retry-after": formatdate(time.time() + 30, usegmt=True)}) == pytest.approx(30, abs=2)
    assert asked_to_wait({"retry-after": "soon"}) == 0


@pytest.mark.parametrize(
    "fault", [refusal(500), refusal(503), None, (200, b"<html>", {}), CUT_STREAM, answer("Half a", "abort")]
)
def test_an_outage_costs_no_row(server, fault):
    calls = count()
    assert errors(server.run(lambda _: fault if 3 < next(calls) < 40 else answer())) == {None: 16}


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (refusal(500), "server error 500"),
        (refusal(400, "flagged"), "server error 400"),
        (refusal(403, "flagged"), "server error 403"),
        (refusal(400, "This model's maximum context length is 8 tokens"), "prompt too long"),
        (refusal(429, "Request too large for big on tokens per min"), "server error 429"),
        (answer(None, "content_filter"), "refused by the server"),
    ],
)
def test_a_row_that_always_fails_is_counted_and_fails_alone(server, fault, error):
    bench = server.run(lambda body: fault if row(body) == 15 else answer(), "max_failed_share=0.1")
    assert errors(bench) == {None: 15, error: 1}


def test_a_long_outage_fails_the_step_and_the_next_attempt_pays_only_for_the_rest(server):
    bench = server.run(lambda body: answer() if 0 < row(body) < 10 or len(server.asked) < 5 else refusal(503))
    [failure] = [found for attempts in bench.store.failures().values() for found in attempts.values()]
    assert ("does not answer: 503" in failure.message, failure.permanent) == (True, False)
    time.sleep(0.5)
    server.asked.clear()
    assert errors(server.run(lambda _: answer())) == {None: 16}
    assert sorted(row(body) for *_, body in server.asked) == list(range(10, 16))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (refusal(401, f"Incorrect key: {KEY}"), "Check its `api_key_env`"),
        (refusal(404, "no such model"), "Check its `model`, and its `endpoint`"),
        (refusal(307, location="/elsewhere"), "Check its `model`, and its `endpoint`"),
        (refusal(429, "insufficient_quota"), "Add credit"),
        (refusal(400, "Unsupported parameter: top_p"), "drop a field with `request: {FIELD: null}`"),
        ((200, {"choices": answer()[1]["choices"]}, {}), "no token counts"),
    ],
)
def test_a_fault_that_would_repeat_ends_the_step_at_once_and_never_shows_the_key(server, fault, message, capsys):
    bench = server.run(lambda _: fault)
    assert ([message in failure for failure in bench.failures()], len(server.asked) <= 8) == ([True], True)
    stored = b"".join(path.read_bytes() for path in bench.store.root.rglob("*") if path.is_file())
    assert KEY not in stored.decode(errors="replace") + capsys.readouterr().out


def test_replies_in_flight_are_kept_when_the_credit_ends(server):
    bench = server.run(lambda body: refusal(402) if row(body) == 0 else time.sleep(0.2) or answer())
    journals = bench.store.attempts(bench.step(STEP).key).glob("*/completions-*.jsonl")
    assert (len(list(read_lines(journals))), len(server.asked)) == (3, 4)


def test_reasoning_that_only_the_total_counts(server):
    reply = answer()[1] | {"usage": {"prompt_tokens": 7, "total_tokens": 107}}
    assert {found["tokens"] for found in server.run(lambda _: (200, reply, {})).rows(STEP)} == {100}


def test_a_verdict_that_cannot_be_read_is_asked_for_again(server, toy_spec, tmp_path):
    served = f"{{model: big, endpoint: '{server.url}'}}"
    settings = [f"judge={served}", f"methods=[{{model: {served}}}]"]

    def judged(verdict):
        server.reply = lambda body: answer(verdict(body) if "response_format" in body else "<answer>yes</answer>")
        return Bench(tmp_path / "store", toy_spec, *settings).run()

    assert "unreadable verdict: 12" in judged(lambda _: "Correct.").failures()[0]
    bench = judged(lambda body: 'So:\n```json\n{"verdict": "correct"}\n```\nDone.' if body["seed"] else "")
    assert bench.report().results[0].rows[0].values["test"]["llm"].value == 100


def test_another_server_is_not_sent_the_first_ones_key():
    for change in ("teacher.endpoint=https://other.example.org", "teacher={model: x, endpoint: 'http://other.test'}"):
        steps = compiled(HOSTED, change).steps.values()
        assert {step.endpoint.api_key_env for step in steps if step.name.startswith("teacher")} == {None}


def test_a_server_with_fields_of_its_own(server):
    def reply(body):
        if "max_tokens" in body or "top_p" in body or "stream_options" in body or body["tier"] != "flex":
            return refusal(400, "Use 'max_completion_tokens' instead.")
        return answer(
            [{"type": "thinking"}, {"type": "text", "text": f"<think>a</think>{body['max_completion_tokens']}"}]
        )

    bench = server.run(reply, "teacher.request={top_p: null, tier: flex, stream: null}", "teacher.max_tokens=9")
    assert {(found["reasoning"], found["final"]) for found in bench.rows(STEP)} == {("a", "9")}


@pytest.mark.parametrize(("fault", "failed"), [(refusal(401), 1), (None, 1), (refusal(429), 0), (answer(), 0)])
def test_an_endpoint_is_tried_before_any_model_runs(server, toy_spec, tmp_path, fault, failed):
    server.reply = lambda _: fault
    bench = Bench(tmp_path / "store", toy_spec, *server.settings)
    bench.experiment = prepared(bench.experiment, set(), set(), False)
    bench.lab.apply(bench.experiment, "ada", True)
    check, steps = bench.step("check/big").key, bench.experiment.wanted_steps()
    assert len(bench.run(check).failures()) == failed
    assert {step.key for step in steps if step.model} <= downstream(steps, [check])


def test_a_missing_key_is_named_before_anything_is_written(server, toy_spec, tmp_path, monkeypatch):
    monkeypatch.delenv("LAB_KEY")
    result = mbt_run("apply", toy_spec, "--set", server.settings[0], cwd=tmp_path)
    assert (result.stderr, (tmp_path / ".mbt/steps").exists()) == (
        "big needs its key in LAB_KEY. Set that variable.\n",
        False,
    )


def test_an_endpoint_is_keyed_by_its_model_and_its_revision_or_else_its_url():
    def keys(*settings):
        return set(compiled(HOSTED, *settings).steps)

    assert keys() == keys("teacher.concurrency=1", "teacher.api_key_env=OTHER", "teacher.context=9")
    assert all(keys() != keys(f"teacher.{change}") for change in ("model=x", "endpoint=http://x", "request={a: 1}"))
    assert keys("teacher.revision=v1") == keys("teacher.revision=v1", "teacher.endpoint=http://x") != keys()


def test_one_job_at_a_time_asks_an_endpoint_and_takes_no_gpu():
    steps = compiled(HOSTED).wanted_steps()
    loaded = {step.key for step in steps if step.stage == "load"}
    [job] = [job for job in next_jobs(Situation([steps], EIGHT_GPUS.pools, loaded)) if job.steps[0].endpoint]
    assert (job.gpus, {step.name for step in job.steps}) == (0, {STEP, "teacher/solve"})
    answered = loaded | {step.key for step in steps if "/base/" in step.name and step.stage == "generate"}
    now = Situation([steps], EIGHT_GPUS.pools, answered, running=[job])
    assert ([job for job in next_jobs(now) if job.steps[0].endpoint], worth_resizing(now)) == ([], [])


def test_a_site_gives_a_key_only_to_jobs_that_ask_its_own_endpoint(server, toy_spec, tmp_path):
    site = Site(api_keys=[ApiKey(env="LAB_KEY", secret="lab-key", endpoint=f"{server.url}/")])
    lab = Lab(Store(tmp_path / "store"), lambda: EIGHT_GPUS, site)
    experiment = compiled_for(lab, toy_spec, *server.settings)
    lab.apply(experiment, "ada", False)
    jobs = simulate([experiment.wanted_steps()], set(), "mbt", site.pools)
    assert [job.steps[0].name for job in jobs if json.dumps("lab-key") in manifest(job, site)] == [STEP]
    for change in ("teacher.api_key_env=HF_TOKEN", f"teacher={{endpoint: '{server.url}/x', api_key_env: LAB_KEY}}"):
        with pytest.raises(UserError, match="It offers: LAB_KEY for"):
            lab.apply(compiled_for(lab, toy_spec, *server.settings, change), "ada", False)
