import json

from mbt_runner.compiler import compile_spec
from mbt_runner.sources import Sources
from mbt_runner.spec.load import load_spec
from mbt_runner.spec.smoke import rehearsal
from mbt_stages.data.questions import to_questions
from mbt_stages.data.records import read_records
from mbt_stages.files import read_lines
from mbt_stages.stages.load import smoke_sample
from mbt_stages.store import Store
from support import EIGHT_GPUS, SPECS, compiled, fixed_pin, mbt_run, write_jsonl


def test_it_has_every_stage_model_and_gpu_count_of_the_real_run_and_none_of_its_steps():
    real, loaded = compiled(SPECS / "all.yaml"), rehearsal(load_spec(SPECS / "all.yaml", ["seeds=[0, 1]"]))
    smoke = compile_spec(loaded, loaded.cells, Sources(fixed_pin), EIGHT_GPUS)

    def kinds(experiment):
        steps = experiment.steps.values()
        return {(s.stage, s.settings.get("rubric"), s.model and s.model.weights.size, s.gpus) for s in steps}

    assert kinds(smoke) == kinds(real)
    assert smoke.steps.keys().isdisjoint(real.steps)
    assert (smoke.name, len(smoke.cells)) == ("all.smoke", len(real.cells) - 5)
    assert not any(evaluation.paper for cell in smoke.cells for evaluation in cell.evaluations.values())


def test_its_rows_include_the_longest(shared):
    questions = list(to_questions(read_records(shared / "data/musique/ans_dev.jsonl", ".jsonl", ""), "musique"))
    chosen = smoke_sample(iter(questions), 0)
    assert len({question["id"] for question in chosen}) == 32
    assert chosen[0] == max(questions, key=lambda question: len(str(question["passages"])))
    assert smoke_sample(questions[:3], 0) != [] == smoke_sample([], 0)


def test_it_samples_among_the_questions_that_have_imported_traces(scripted, tmp_path):
    questions = [{"id": i, "question": "no", "answer": "yes", "context": []} for i in range(2000)]
    write_jsonl(tmp_path / "train.jsonl", questions)
    traces = write_jsonl(tmp_path / "traces.jsonl", [{"id": i, "trace": "maybe"} for i in range(0, 2000, 50)])
    bench, _ = scripted(None, f"methods=[{{method: mbt-s-sft, traces: {traces}}}]", smoke=True)
    assert len(bench.run(bench.step("/sft").key).rows("/select")) == 32


def test_its_verdicts_are_never_copied_into_a_real_run(scripted):
    def reply(request, _):
        return {"final": '{"verdict": "correct"}' if request.json_schema else "<answer>yes</answer>"}

    for smoke in (True, False):
        bench, script = scripted(reply, "methods=[base]", smoke=smoke)
        bench.run()
        assert sum(bool(request.json_schema) for request in script.asked) == 12


def test_apply_smoke_trains_two_updates_shows_examples_and_leaves_the_real_run_untouched(toy_spec, tmp_path):
    arguments = [toy_spec, "--set", "methods=[mbt-s]", "--set", "grpo.steps=50"]
    result = mbt_run("apply", *arguments, "--smoke", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for shown in ("smoke/toy/mbt-s/select\n  Question", "  Trace", "toy (smoke run, not a result)"):
        assert shown in result.stdout
    store = Store(tmp_path / ".mbt")
    trained = [key for key in store.finished() if key.startswith(("sft", "grpo"))]
    assert [max(p["step"] for p in read_lines([store.step(key) / "metrics.jsonl"])) for key in trained] == [2, 2]
    assert {
        step["state"] for step in json.loads(mbt_run("plan", *arguments, "--json", cwd=tmp_path).stdout)["steps"]
    } == {"todo"}
    assert "No experiment 'toy'" in mbt_run("report", *arguments, cwd=tmp_path).stderr
    assert "smoke run" in mbt_run("report", *arguments, "--smoke", cwd=tmp_path).stdout
