"""Generation, selection, scoring and judging, with an engine that is scripted to misbehave."""

import pytest

from mbt_runner.report.formats import as_csv
from mbt_stages.engines.interface import PROMPT_TOO_LONG, Completion
from mbt_stages.errors import UserError
from mbt_stages.stages import generate
from support import Bench


class Script:
    """Answers by a function of the request, and remembers what it was asked."""

    def __init__(self, reply):
        self.reply, self.asked = reply, []

    def complete(self, requests, sampling):
        for request in requests:
            self.asked.append(request)
            yield Completion(request.id, **self.reply(request, sampling))


@pytest.fixture
def scripted(toy_spec, toy_model, tmp_path, monkeypatch):
    def make(reply, *changes):
        script = Script(reply)
        monkeypatch.setattr("mbt_stages.worker.Worker._start_engine", lambda *_: script)
        return Bench(tmp_path / "store", toy_spec, f"judge={toy_model}", *changes), script

    return make


RIGHT = {"reasoning": "hmm", "final": "<answer>Yes.</answer>", "tokens": 10}
OUTPUTS = {
    "test0": {"reasoning": "<answer>yes</answer> again and again", "cut_off": True, "tokens": 24},
    "test1": {"final": "<answer>yes</answer> and on and", "cut_off": True, "tokens": 24},
    "test2": {"final": "yes", "tokens": 2},
    "test3": {"tokens": 1},
    "test4": {"final": "<answer>yes indeed</answer>", "tokens": 10},
    "test5": {"final": "<answer>garbled</answer>", "tokens": 10},
    "test6": {"error": PROMPT_TOO_LONG},
}


def student_and_judge(request, sampling):
    if sampling.json_schema:
        assert sampling.temperature == 0
        return {"final": '{"verd' if "garbled" in request.messages[0]["content"] else '{"verdict": "correct"}'}
    return OUTPUTS.get(request.id, RIGHT)


def test_bad_outputs_score_zero_and_unprocessed_rows_are_counted_apart(scripted):
    changes = ["methods=[base]", "metrics=[em, f1, llm, degen, len]", "max_failed_share=0.1"]
    bench, _ = scripted(student_and_judge, *changes)
    [row] = bench.run().lab.report("toy").rows
    assert row.values["test"] == {
        "em": (pytest.approx(100 * 6 / 11), 11),
        "f1": (pytest.approx(100 * (6 + 2 / 3) / 11), 11),
        "llm": (pytest.approx(100 * 7 / 10), 10),
        "degen": (1, 11),
        "len": (pytest.approx((24 + 24 + 2 + 1 + 70) / 11), 11),
        "no_answer": (pytest.approx(100 * 3 / 11), 11),
    }
    assert row.notes == [
        "toy/base/test/answer left out 1 of 12 (prompt too long: 1)",
        "toy/base/test/judge left out 1 of 11 (unreadable verdict: 1)",
    ]


def test_too_many_unprocessed_rows_fail_the_step_and_a_retry_asks_only_for_those(scripted):
    bench, _ = scripted(student_and_judge, "methods=[base]", "metrics=[em]")
    assert (
        "1 of 12 rows could not be processed (prompt too long: 1). Raise the model's `context`"
        in bench.run().failures()[0]
    )
    bench, script = scripted(lambda *_: RIGHT, "methods=[base]", "metrics=[em]")
    assert len(bench.run().rows("/score")) == 12
    assert [request.id for request in script.asked] == ["test6"]


def test_a_killed_generation_resumes_with_every_row_exactly_once(scripted):
    def dies(request, _):
        if request.id == "test5":
            raise KeyboardInterrupt
        return {"final": str(request.seed)}

    bench, _ = scripted(dies)
    settings, first = bench.attempt("base/test/answer", engine=Script(dies))
    with pytest.raises(KeyboardInterrupt):
        generate.run(settings, first)
    with (first.folder / "completions.jsonl").open("a") as journal:
        journal.write('{"id": "test5", "fin')
    bench, script = scripted(lambda request, _: {"final": str(request.seed)})
    rows = bench.run(first.step.key).rows("base/test/answer")
    assert [request.id for request in script.asked] == [f"test{i}" for i in range(5, 12)]
    assert [row["id"] for row in rows] == [f"test{i}" for i in range(12)]
    assert len({row["final"] for row in rows}) == 12


def test_the_judge_is_not_asked_the_same_thing_twice_across_cells(scripted):
    bench, script = scripted(student_and_judge, "methods=[base, prompt]", "max_failed_share=0.1")
    bench.run()
    asked = [str(request.messages) for request in script.asked if not request.id.startswith("test")]
    assert len([text for text in asked if "garbled" not in text]) == len(set(asked)) - 1 == 7
    assert [row["verdict"] for row in bench.rows("prompt/test/judge")] == [
        row["verdict"] for row in bench.rows("base/test/judge")
    ]


def test_only_the_prompt_method_gets_the_five_phase_system_prompt(scripted):
    bench, script = scripted(lambda *_: RIGHT, "methods=[base, prompt]", "metrics=[em]")
    bench.run()
    plain, prompted = (request.messages for request in script.asked if request.id == "test0")
    assert prompted[1:] == plain
    assert prompted[0]["role"] == "system"
    assert "5. Verification" in prompted[0]["content"]


def test_mbt_r_is_one_conversation_over_every_draft_right_or_wrong(scripted):
    def reply(request, _):
        kind = "rewrite" if len(request.messages) == 3 else "solution" if "worked" in str(request.messages) else "draft"
        return {"reasoning": f"private {kind}", "final": f"{kind} of {request.id}.", "cut_off": request.id == "train9"}

    bench, script = scripted(reply, "methods=[mbt-r]")
    traces = bench.run(bench.step("/select").key).rows("/select")
    solve, solution, rewrite = next(r.messages for r in script.asked if r.id == "train3" and len(r.messages) == 3)
    assert [solve] in [request.messages for request in script.asked]
    assert "Correct answer: yes" in solve["content"]
    assert solution == {"role": "assistant", "content": "solution of train3."}
    assert "private draft\n\ndraft of train3." in rewrite["content"]
    assert traces[3] == {"id": "train3", "reasoning": "rewrite of train3.", "final": "<answer>yes</answer>"}
    assert bench.store.manifest(bench.step("/select").key).summary.dropped == {"cut off": 1}


def test_rs_keeps_exact_matches_with_their_own_words(scripted):
    changes = ["methods=[rs]", "train=test", "max_failed_share=0.1"]
    bench, _ = scripted(student_and_judge, *changes)
    traces = bench.run(bench.step("/select").key).rows("/select")
    assert traces == [{"id": f"test{i}", "reasoning": "hmm", "final": RIGHT["final"]} for i in range(7, 12)]
    dropped = {"cut off": 2, "no answer": 1, "empty": 1, "wrong answer": 2, "not generated": 1}
    assert bench.store.manifest(bench.step("/select").key).summary.dropped == dropped


def test_seeds_are_averaged_and_aes_is_against_base(scripted):
    changes = ["methods=[base, {method: prompt, label: '=1+1, \"x\"'}]", "metrics=[em, aes_em]", "seeds=[0, 1]"]
    bench, script = scripted(None, *changes)
    for cell, (right, tokens) in zip(bench.experiment.cells, [(6, 10), (4, 10), (9, 5), (3, 20)], strict=True):
        script.reply = lambda r, _, right=right, tokens=tokens: {
            **(RIGHT if int(r.id[4:]) < right else {}),
            "tokens": tokens,
        }
        if cell is bench.experiment.cells[-1]:
            assert "test em has 1 of 2 seeds" in bench.lab.report("toy").rows[1].notes[0]
        bench.run(*cell.steps)
    lines = as_csv(bench.lab.report("toy")).splitlines()
    assert lines[0] == "scale,method,dataset,metric,value,low,high,n,paper"
    assert lines[2] == "toy,base,test,aes_em,0,,,12,"
    # Seed 0: 0.5 + 3 * 0.5 = 2. Seed 1: -1 - 5 * 0.25 = -2.25.
    assert lines[4:6] == ['toy,"\'=1+1, ""x""",test,em,50,,,12,', 'toy,"\'=1+1, ""x""",test,aes_em,-0.125,,,12,']


def test_a_template_cannot_reach_outside_its_sandbox(scripted, tmp_path):
    (tmp_path / "student.jinja").write_text("{{ question.__class__.__mro__ }}")
    bench, script = scripted(None)
    with pytest.raises(UserError, match="A prompt template failed on question test0"):
        generate.run(*bench.attempt("base/test/answer", engine=script))
