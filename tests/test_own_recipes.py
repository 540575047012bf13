"""Recipes, phases, teachers and code that the paper does not have."""

import json
import re

import pytest

from mbt_k8s.site import Site
from mbt_runner.lab import Lab
from mbt_runner.prepare import prepared
from mbt_runner.schedule import simulate
from mbt_runner.spec.load import load_spec
from mbt_stages.errors import UserError
from mbt_stages.prompts import STAND_INS, Conversation
from mbt_stages.store import Store
from support import EIGHT_GPUS, SPECS, compiled, compiled_for

TABLE1 = SPECS / "table1.yaml"
CODE = """\
import dataclasses
import numpy

@dataclasses.dataclass
class Unused:
    field: "int"

def even(row):
    return numpy.bool_(row["question"].count("no") % 2 == 0)

def shout(row):
    return row["reasoning"].upper()

def size(row):
    return row["tokens"] if row["em"] else None

def forgets(row):
    pass

def crashes(row):
    return row["lenght"]

def two(row, other):
    return 1
"""


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def reply(request, _):
    """The student is right on the first four questions, and loops on the fifth."""
    number, text = int(re.sub(r"\D", "", request.id)), request.messages[-1]["content"]
    if "<draft>" in text:
        return {"final": "rewrite of " + " ".join(re.search("<draft>(.*)</draft>", text, re.DOTALL)[1].split())}
    if "Correct answer" in text:
        return {"final": "solution"}
    if number == 4:
        return {"reasoning": "loop", "cut_off": True, "tokens": 99}
    return {
        "reasoning": f"draft {number}",
        "final": f"<answer>{'yes' if number < 4 else 'no'}</answer>",
        "tokens": number,
    }


def trained_on(bench):
    key = bench.experiment.cells[-1].traces
    assert not bench.run(key).failures()
    return [row["reasoning"] for row in bench.store.rows(key)]


def test_a_recipe_rewrites_only_wrong_drafts_and_pays_for_no_other(scripted):
    bench, script = scripted(reply, "methods=[{label: mine, source: student, filter: wrong, change: rewrite}]")
    assert trained_on(bench) == [
        "rewrite of loop",
        *(f"rewrite of draft {n}" for n in range(5, 16)),
    ]
    assert len(script.asked) == 16 + 12 + 12


def test_filters_and_changes_run_in_order_after_the_methods_own(scripted, code):
    entry = "{method: rs, label: mine, filter: mine.py:even, change: [mine.py:shout, rewrite, mine.py:shout]}"
    bench, script = scripted(reply, f"methods=[{entry}]")
    assert trained_on(bench) == ["REWRITE OF DRAFT 0", "REWRITE OF DRAFT 2"]
    assert "DRAFT 2" in script.asked[-1].messages[-1]["content"]
    assert "toy/mine/even left out 2 of 4 (by even: 2)" in bench.report().results[0].notes
    bench, _ = scripted(reply, "methods=[{method: mbt-r-sft, label: mine, final_filter: mine.py:even}]")
    assert len(trained_on(bench)) == 8


def test_drafts_from_a_file_can_be_rewritten(scripted, tmp_path):
    (tmp_path / "drafts.csv").write_text("ID,Response\ntrain3,<think>mine</think>so\n")
    bench, _ = scripted(reply, f"methods=[{{label: mine, traces: {tmp_path}/drafts.csv, change: rewrite}}]")
    assert trained_on(bench) == ["rewrite of mine so"]
    (tmp_path / "traces.csv").write_text("id,trace\ntrain3,finished\n")
    bench, _ = scripted(reply, f"methods=[{{method: mbt-s, label: x, traces: {tmp_path}/traces.csv, change: rewrite}}]")
    assert trained_on(bench) == ["rewrite of finished"]


def test_a_pruners_settings_can_be_swept_and_overridden():
    rows = "methods=[{method: tokenskip, sweep: {tokenskip.ratio: [0.5, 1]}}, {method: limopro, limopro: {drop: 0.3}}]"
    cells = compiled(TABLE1, rows, "scales=[4b]").cells
    assert [cell.method for cell in cells] == ["tokenskip ratio=0.5", "tokenskip ratio=1", "limopro"]


def test_a_self_teacher_that_only_thinks_and_answers_has_its_thinking_taken(scripted, tmp_path):
    (tmp_path / "own.jinja").write_text("Own {{ question }}")
    first = f"{{method: mbt-r-sft, label: one, prompts: {{student: {tmp_path}/own.jinja}}}}"
    thinks = {"reasoning": "thought", "final": "<answer>yes</answer>"}
    bench, script = scripted(lambda *_: thinks, "teacher=student", f"methods=[{first}, {{start: one, label: two}}]")
    assert bench.run(bench.step("/select").key).rows("/select")[0]["reasoning"] == "thought"
    assert script.asked[-1].messages[1]["content"].startswith("thought")
    assert bench.step("one/test/answer").key == bench.experiment.cells[1].evaluations["test"].outputs


def test_changed_phases_that_a_teachers_own_prompts_ignore_are_refused():
    with pytest.raises(UserError, match="none of the prompts of `mbt-s` shows `phases`"):
        load_spec(SPECS / "demo.yaml", ["phases.planning=false", "methods=[prompt, mbt-s]"])


def test_a_recipe_that_the_paper_has_is_its_method():
    own = "methods=[{source: student, change: rewrite, grpo: true}, {source: teacher, filter: exact_match}]"
    assert compiled(TABLE1, own).cells == compiled(TABLE1, "methods=[mbt-r, distill]").cells


def test_each_student_teaches_itself_and_each_round_starts_from_the_last():
    rounds = "methods=[{method: mbt-r, label: one}, {method: mbt-r, label: two, start: One}]"
    experiment = compiled(TABLE1, "teacher=student", rounds, "scales=[0.6b, 4b]", "drafts.temperature=0.3")
    steps = {step.name: step for step in experiment.steps.values()}
    for scale in ("0.6b", "4b"):
        assert {steps[f"{scale}/{name}"].model.weights.hub for name in ("draft", "solve", "rewrite")} == {
            f"Qwen/Qwen3-{scale.upper()}"
        }
        later = [f"{scale}/one/draft", f"{scale}/one/solve", f"{scale}/one/rewrite", f"{scale}/two/sft"]
        assert {steps[name].model.weights.step for name in later} == {steps[f"{scale}/one/grpo"].key}
    sampling = steps["4b/rewrite"].settings["sampling"]
    assert (sampling["temperature"], sampling["reasoning_effort"]) == (0.3, None)
    assert not any(evaluation.paper for cell in experiment.cells for evaluation in cell.evaluations.values())


def test_a_checkpoint_is_a_row_that_is_only_evaluated_and_is_no_base():
    experiment = compiled(TABLE1, "methods=[{model: lab/tuned, scales: [4b]}, base]", "scales=[4b]")
    theirs, base = experiment.cells
    assert {experiment.steps[key].stage for key in theirs.steps} == {"load", "generate", "score", "judge"}
    assert experiment.steps[theirs.evaluations["musique"].outputs].model.weights.hub == "lab/tuned"
    assert (theirs.method, experiment.bases()[theirs.identity], theirs.evaluations["musique"].paper) == (
        "tuned",
        base,
        {},
    )


def prompts(experiment, *endings):
    question = {"id": "", "question": "Q", "answer": "A", "aliases": [], "passages": []}
    steps = [next(step for step in experiment.steps.values() if step.name.endswith(ending)) for ending in endings]
    conversations = [Conversation.model_validate(step.settings["conversation"]) for step in steps]
    return [json.dumps(conversation.messages(question, **STAND_INS)) for conversation in conversations]


def test_a_change_of_phases_reaches_the_teacher_the_baseline_and_the_rubric_together():
    phases = "phases={Verification: false, correction: null, planning: Sketch it., "
    phases += "recall: {name: Recall, task: t, before: planning}}"
    usual, own = (compiled(TABLE1, "metrics=[llm, mqi]", *more) for more in ([], [phases]))
    for text in prompts(own, "synthesize", "rewrite", "prompt/musique/answer", "mqi"):
        assert re.search("Understanding and filtering.*Recall: t.*Planning: Sketch it.\\\\n.*Execution", text)
        assert not re.search("erif|orrection|five|reject it", text)
    changed = {
        step.name.split("/")[-1 if step.name.endswith("mqi") else 1]
        for key, step in own.steps.items()
        if key not in usual.steps
    }
    assert changed == {"synthesize", "rewrite", "mbt-s", "mbt-r", "prompt", "mqi"}
    assert {cell.method for cell in own.cells if not cell.evaluations["musique"].paper} == {"prompt", "mbt-s", "mbt-r"}


def test_a_phase_keeps_its_column_when_another_is_dropped(scripted):
    def rate(request, sampling):
        if not request.json_schema:
            return {"reasoning": "so", "final": "<answer>yes</answer>", "tokens": 1}
        return {
            "final": json.dumps({name: name == "phase2" for name in request.json_schema["properties"]} | {"level": 3})
        }

    rows = "methods=[base, {method: prompt, label: less, phases: {planning: false}}]"
    [result] = scripted(rate, rows, "metrics=[phase2, phase3]")[0].run().report().results
    values = [{name: found.value for name, found in row.values["test"].items()} for row in result.rows]
    assert values == [{"phase2": 100, "phase3": 0, "no_answer": 0}, {"phase3": 100, "no_answer": 0}]
    assert result.notes[0].startswith(
        "less is rated on phases that are not the paper's: P1 Understanding and filtering, P3"
    )


def test_an_own_metric_is_a_column_with_its_interval_and_rank(scripted, code):
    metrics = "metrics=[mine.py:size, {function: mine.py:even, name: sentences, better: higher}]"
    [result] = scripted(reply, "methods=[base]", metrics)[0].run().report().results
    size, even = (result.rows[0].values["test"][name] for name in ("size", "sentences"))
    assert ((size.value, size.n), (even.value, even.n), size.low < 1.5 < size.high) == ((1.5, 4), (0.5, 12), True)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("filter: mine.py:forgets", "mine.py:forgets returned None on question train0. A filter must return True or"),
        ("change: mine.py:even", "A transform must return the new reasoning"),
        ("filter: mine.py:crashes", "mine.py:crashes failed on question train0, at line 21: KeyError: 'lenght'"),
    ],
)
def test_a_function_that_goes_wrong_is_named_with_its_line_and_row(scripted, code, part, message):
    bench, _ = scripted(reply, f"methods=[{{method: rs, label: mine, {part}}}]")
    assert [message in failure for failure in bench.run().failures()] == [True]


def test_code_that_cannot_be_imported_stops_the_run_before_any_model(scripted, code):
    code.write_text("import not_installed_anywhere\n" + CODE)
    bench, script = scripted(reply, "methods=[mbt-s]", "grpo.reward=mine.py:size")
    bench.experiment = prepared(bench.experiment, set(), set(), False)
    assert (["only what is installed" in failure for failure in bench.run().failures()], script.asked) == ([True], [])


def test_a_function_is_keyed_by_its_content_and_not_its_path(code):
    def keys(reward):
        return {key: step.name for key, step in compiled(TABLE1, f"grpo.reward={reward}").steps.items()}

    before = keys("mine.py:size")
    assert keys(f"{code.rename('moved.py')}:size") == before != keys("moved.py:even") != keys("em") != keys("f1")
    code.write_text(CODE + "# edited")
    new = {name.rpartition("/")[2] for key, name in keys("mine.py:size").items() if key not in before}
    assert new == {"grpo", "answer", "score", "judge"}
    assert not compiled(TABLE1, "grpo.reward=em", "methods=[mbt-s]").cells[0].evaluations["musique"].paper


@pytest.mark.parametrize("setting", ["grpo.reward=mine.py:size", "metrics=[mine.py:size]"])
def test_a_site_can_forbid_code_and_gc_keeps_the_file(toy_spec, code, tmp_path, setting):
    lab = Lab(Store(tmp_path / "store"), lambda: EIGHT_GPUS, Site(allow_user_code=False))
    experiment = compiled_for(lab, toy_spec, "methods=[grpo]", setting)
    with pytest.raises(UserError, match=r"such as mine\.py:size\. Ask the admin for `site\.allowUserCode`"):
        lab.apply(experiment, "ada", False)
    lab = Lab(Store(tmp_path / "store"), lambda: EIGHT_GPUS, Site())
    lab.apply(experiment, "ada", False)
    assert lab.gc(False) == []
    jobs = simulate([experiment.wanted_steps()], set(), "", EIGHT_GPUS.pools)
    assert all(len({bool(step.code) for step in job.steps}) == 1 for job in jobs)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("methods=[{label: x}]", "say what this row is"),
        ("methods=[{source: student}]", "Give it a `label`"),
        ("methods=[{method: base, filter: wrong}]", "filter: there are no traces"),
        ("methods=[{method: rs, filter: wrong}]", "no trace is both"),
        ("methods=[{method: rs, filter: exact}]", "unknown filter 'exact'. Did you mean 'exact_match'?"),
        ("methods=[{method: mbt-s, filter: exact_match}]", "so none is wrong"),
        ("methods=[{method: tokenskip, change: rewrite}]", "this one has tokenskip, rewrite"),
        ("methods=[{method: rs, label: b, start: a}, {method: rs, label: a}]", "no row above it at 0.6b has that"),
        ("methods=[{model: lab/x}]", "as in `scales: [0.6b]`"),
        ("methods=[{method: rs, teacher: lab/x}]", "need no teacher"),
        ("methods=[{method: rs, phases: {planning: false}}]", "none of the prompts of `rs` shows `phases`"),
        ("methods=[{method: rs, prompts: {judge: p.jinja}}]", "all rows are judged alike"),
        ("phases={verificaton: false}", "unknown phase. Did you mean 'verification'?"),
        ("phases={planning: no}", "To drop a phase, write `false`"),
        ("phases={planning: {before: later}}", "planning.before: unknown phase"),
        ("metrics=[phase6]", "no row has the phase"),
        ("metrics=[{function: mine.py:size, name: EM}]", "another metric is named `em`"),
        ("grpo.reward=mine.py", "write a function of your own as file.py:name"),
        ("grpo.reward=mine.py:sise", "has no function `sise`. Did you mean 'size'?"),
        ("grpo.reward=mine.py:two", "mine.py:23: `two` is called with one row"),
        ("grpo.reward=broken.py:f", "broken.py:1 is not valid Python"),
        ("grpo.reward=needy.py:f", "imports a file beside it"),
        ("prompts.student=p.jinja", "'dict object' has no attribute 'titel'. A passage has `title` and `text`"),
        ("prompts.student=q.jinja", "never shows `question`. Write it as {{ question }}"),
        ("teacher={model: student, gpus: 2}", "teacher.gpus: this teacher is loaded as the student is"),
        ("judge=student", "only a teacher can be `student`"),
        ("teacher={endpoint: 'https://u:secret@host/v1'}", "with no password"),
        ("teacher={endpoint: 'https://host/v1', api_key_env: sk-secret}", "and never the key"),
        ("teacher={endpoint: 'https://host/v1/chat/completions'}", "give the base URL"),
        ("teacher={concurrency: 2}", "it is for a model at an `endpoint`"),
        ("students.4b={endpoint: 'https://host/v1'}", "cannot be tuned"),
    ],
)
def test_a_mistake_is_named(code, tmp_path, setting, message):
    files = {"broken.py": "def f(:", "needy.py": "import mine\nf = 1", "q.jinja": "Q: {question}"}
    for name, text in (files | {"p.jinja": "{{ question }}{% for p in passages %}{{ p.titel }}{% endfor %}"}).items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        load_spec(TABLE1, [setting])
