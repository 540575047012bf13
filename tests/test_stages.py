"""Generation, selection, scoring and judging, with an engine that is scripted to misbehave."""

import json

import pytest

from mbt_stages.engines.interface import PROMPT_TOO_LONG
from mbt_stages.errors import UserError
from mbt_stages.stages import generate
from support import Script, compiled, write_jsonl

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
    if request.json_schema:
        assert sampling.temperature == 0
        return {"final": '{"verd' if "garbled" in request.messages[0]["content"] else '{"verdict": "correct"}'}
    return OUTPUTS.get(request.id, RIGHT)


def test_bad_outputs_score_zero_and_unprocessed_rows_are_counted_apart(scripted):
    changes = ["methods=[base]", "metrics=[em, f1, llm, degen, len]", "max_failed_share=0.1"]
    bench, _ = scripted(student_and_judge, *changes)
    [result] = bench.run().report().results
    assert {name: (found.value, found.n) for name, found in result.rows[0].values["test"].items()} == {
        "em": (pytest.approx(100 * 6 / 11), 11),
        "f1": (pytest.approx(100 * (6 + 2 / 3) / 11), 11),
        "llm": (pytest.approx(100 * 7 / 10), 10),
        "degen": (1, 11),
        "len": (pytest.approx((24 + 24 + 2 + 1 + 70) / 11), 11),
        "no_answer": (pytest.approx(100 * 3 / 11), 11),
    }
    assert result.notes == [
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
    assert len(asked) == len(set(asked)) == 8  # one gets an unreadable reply
    assert bench.rows("prompt/test/judge") == bench.rows("base/test/judge")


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
    assert traces[3] == {
        "id": "train3",
        "reasoning": "rewrite of train3.",
        "final": "<answer>yes</answer>",
        "leak": None,
        "cut_off": False,
        "tokens": None,
    }
    assert bench.store.manifest(bench.step("/select").key).summary.dropped == {"cut off": 1}


def test_rs_keeps_exact_matches_with_their_own_words(scripted):
    changes = ["methods=[rs]", "train=test", "max_failed_share=0.1"]
    bench, _ = scripted(student_and_judge, *changes)
    traces = bench.run(bench.step("/select").key).rows("/select")
    assert traces == [
        {"id": f"test{i}", "reasoning": "hmm", "final": RIGHT["final"], "leak": None, "cut_off": False, "tokens": 10}
        for i in range(7, 12)
    ]
    dropped = {"cut off": 2, "no answer": 1, "empty": 1, "wrong answer": 2, "not generated": 1}
    assert bench.store.manifest(bench.step("/select").key).summary.dropped == dropped


def test_a_template_cannot_reach_outside_its_sandbox(scripted, tmp_path):
    (tmp_path / "student.jinja").write_text("{{ question.__class__.__mro__ if 'maybe' in question }}")
    bench, script = scripted(None)
    with pytest.raises(UserError, match="A prompt template failed on question test0"):
        generate.run(*bench.attempt("base/test/answer", engine=script))


def test_each_rewriting_method_rewrites_its_own_authors_drafts(toy_spec):
    steps = compiled(toy_spec, "methods=[distill, limopro, direct-r, distill-r, mbt-r-sft]", "seeds=[0, 1]").steps
    named = {step.name: step for step in steps.values()}

    def source(name, *roles):
        step = named[name]
        for role in roles:
            step = steps[step.inputs[role]]
        return step

    assert source("toy/distill/sft", "traces", "outputs").name == "teacher/draft"
    assert source("toy/limopro/sft", "traces", "traces", "outputs").name == "teacher/draft"
    assert source("toy/direct-r/sft", "traces", "outputs", "draft").name == "teacher/draft"
    assert source("toy/mbt-r-sft/sft", "traces", "outputs", "draft").model.weights.step is None
    for name in ("toy/distill-r/sft", "toy/distill-r/seed1/sft"):
        assert source(name, "traces", "outputs", "draft").model.weights.step == named["toy/distill/sft"].key
        assert named[name].model.weights.step is None


LEAKY = {
    "train1": "We read on. The given answer is yes, so we stop.",
    "train2": "The draft wrongly picks no.",
    "train3": "",
}


@pytest.mark.parametrize("drop", [False, True])
def test_leaks_are_counted_and_shown_and_dropped_only_on_request(scripted, drop):
    def reply(request, _):
        return {"final": LEAKY.get(request.id, "We find that the answer is yes."), "cut_off": request.id == "train4"}

    bench, _ = scripted(reply, "methods=[mbt-s-sft]", f"drop_leaks={drop}")
    select = bench.step("/select")
    kept = {row["id"] for row in bench.run(select.key).rows("/select")}
    assert (len(kept), "train1" in kept) == ((12, False) if drop else (14, True))
    notes = " ".join(bench.report().results[0].notes)
    assert "empty: 1, cut off: 1" in notes
    if drop:
        assert "left out 4 of 16 (mentions the given answer or the draft: 2" in notes
    else:
        assert 'kept 2 of 14 traces that seem to mention the given answer or the draft, as in "We read on.' in notes
    assert LEAKY["train2"] in (bench.store.step(select.key) / "samples.md").read_text()
    assert "left out" in next(step.detail for step in bench.lab.status("toy").steps if step.key == select.key)


def test_a_teachers_own_tags_never_reach_the_frame(scripted):
    finals = {"train0": "We see.</think>\n\n<answer>yes</answer>", "train1": "<answer>yes</answer>"}
    bench, _ = scripted(lambda request, _: {"final": finals.get(request.id, "We see.")}, "methods=[mbt-s-sft]")
    assert [row["reasoning"] for row in bench.run(bench.step("/select").key).rows("/select")] == ["We see."] * 15


def test_drafts_that_looped_are_counted_but_do_not_fail_the_rewrite(scripted):
    def reply(request, _):
        loops = request.id < "train4"
        if len(request.messages) == 3 and loops:
            return {"error": PROMPT_TOO_LONG}
        return {"final": "We see.", "cut_off": loops}

    bench, _ = scripted(reply, "methods=[direct-r]")
    assert len(bench.run(bench.step("/select").key).rows("/select")) == 6
    assert "teacher/rewrite left out 10 of 16 (prompt too long: 10)" in bench.report().results[0].notes


def test_a_broken_judge_is_quoted(scripted):
    bench, _ = scripted(lambda *_: RIGHT, "methods=[base]")
    assert "(unreadable verdict: 12). One reply ended 'hmm<answer>Yes.</answer>'." in bench.run().failures()[0]


def test_questions_answers_and_traces_stay_text_in_every_prompt(scripted, tmp_path):
    odd = "=1% & {{ answer }} | {% if %}"
    row = {"id": "1", "question": f"Q {odd}", "answer": f"A {odd}", "context": [["T", [f"P {odd}"]]]}
    for name in ("train", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [row])
    changes = [
        "methods=[base, mbt-s-sft, mbt-r-sft]",
        "metrics=[llm, rrp, l_obs, included_correct]",
        "prompts={student: null}",
    ]
    output = {"reasoning": f"R {odd}", "final": f"<answer>F {odd}</answer>", "tokens": 5}

    def reply(request, _):
        fields = (request.json_schema or {}).get("properties", {})
        verdict = {name: field["enum"][0] for name, field in fields.items()}
        return {"final": json.dumps(verdict)} if verdict else output

    bench, script = scripted(reply, *changes)
    bench.run(*(step.key for step in bench.experiment.wanted_steps() if step.stage == "select"))
    bench.run(*bench.experiment.cells[0].steps)
    prompts = [" ".join(message["content"] for message in request.messages) for request in script.asked]
    assert len(prompts) == 8  # three of the teacher's, four of the judge's, and the student's
    assert all(f"Q {odd}" in prompt for prompt in prompts)
    assert [sum(f"{letter} {odd}" in prompt for prompt in prompts) for letter in "APRF"] == [6, 4, 4, 2]
