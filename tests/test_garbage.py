"""delete and gc."""

import pytest

from mbt_runner import garbage, tracker
from mbt_stages.tracking.receipts import read_receipt
from mbt_stages.tracking.runs import Runs
from mbt_stages.tracking.steps import send_curves
from mbt_stages.work import Job
from support import Bench, mbt_run


def test_gc_frees_only_what_nothing_needs_and_only_when_told(toy_spec, tmp_path):
    store = (tuned := Bench(tmp_path / ".mbt", toy_spec).run()).store
    tracker.send(store, tuned.experiment)
    base = Bench(tmp_path / ".mbt", toy_spec, "name=base", "methods=[base]")
    everything, report = store.finished(), base.report()
    assert "Cancelled" in mbt_run("cancel", "toy", cwd=tmp_path).stderr
    assert "Nothing to free" in mbt_run("gc", "--yes", cwd=tmp_path).stderr

    assert mbt_run("delete", toy_spec, cwd=tmp_path).returncode == 0
    shown = mbt_run("gc", cwd=tmp_path)
    assert ("toy/mbt-s-sft/sft" in shown.stdout, "toy/base" in shown.stdout) == (True, False)
    assert (store.finished(), tuned.lab.names()) == (everything, ["base"])
    assert mbt_run("gc", "--yes", cwd=tmp_path).stdout == shown.stdout
    assert (store.finished(), base.report()) == (base.experiment.steps.keys(), report)
    assert [path.parent.parent.name for path in store.root.rglob("model.safetensors")] == ["folders"]
    assert base.lab.gc(remove=False) == []

    # Made again, a step may differ. So it gets a run of its own, and so does its cell.
    tracker.send(store, Bench(tmp_path / ".mbt", toy_spec).run().experiment)
    client = Runs(store).client
    names = [run.info.run_name for run in client.search_runs([e.experiment_id for e in client.search_experiments()])]
    assert [names.count(name) for name in ("toy/mbt-s-sft/sft", "toy mbt-s-sft", "toy base")] == [2, 2, 1]


def test_a_job_that_still_runs_keeps_its_attempt_and_all_that_it_is_made_from(toy_spec, tmp_path):
    bench = Bench(tmp_path / "store", toy_spec)
    _, attempt = bench.attempt("/sft")
    bench.store.add_job(Job(name="running", steps=[attempt.step]))
    before = bench.store.finished(), sorted(bench.store.root.glob("folders/*"))
    bench.lab.delete("toy", "anyone", force=True)
    bench.lab.gc(remove=True)
    assert (bench.store.finished(), sorted(bench.store.root.glob("folders/*"))) == before
    assert attempt.output.exists()


def test_wherever_gc_is_stopped_no_step_is_left_without_its_sources(toy_spec, tmp_path, monkeypatch):
    bench = Bench(tmp_path / "store", toy_spec).run()
    bench.lab.delete("toy", "anyone", force=True)

    def only_the_first(store, paths):
        garbage.set_aside(store, [next(path for path in paths if path.parent.name == "steps")])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("mbt_runner.lab.set_aside", only_the_first)
        while bench.store.finished():
            with pytest.raises(KeyboardInterrupt):
                bench.lab.gc(remove=True)
            assert all(
                set(bench.experiment.steps[key].needs) <= bench.store.finished() for key in bench.store.finished()
            )
    bench.lab.gc(remove=True)
    assert [path.name for path in bench.store.root.rglob("*") if path.is_file()] == ["store.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gc", "--yes", "--store", "."], "is not a store"),
        (["gc", "--yes", "--smoke"], "cannot be narrowed with --smoke"),
        (["gc", "--yes", "--store", ".mbt", "-n", "lab"], "both a local store and a cluster"),
        (["delete", "toy", "--only", "base"], "cannot be narrowed with --only"),
    ],
)
def test_what_could_destroy_more_than_was_meant_is_refused(toy_spec, tmp_path, arguments, message):
    Bench(tmp_path / ".mbt", toy_spec)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/mine").touch()
    before = sorted(tmp_path.rglob("*"))
    result = mbt_run(*arguments, cwd=tmp_path)
    assert (result.returncode, message in result.stderr, sorted(tmp_path.rglob("*"))) == (1, True, before)


def test_a_discarded_attempts_curve_does_not_show_in_the_run_of_the_next(toy_spec, tmp_path):
    bench = Bench(tmp_path / "store", toy_spec)
    _, attempt = bench.attempt("/sft")
    attempt.log(999, {"loss": 9})
    tracker.send(bench.store, bench.experiment)
    send_curves(Runs(bench.store), bench.store, attempt.step, 0)
    bench.lab.delete("toy", "anyone", force=True)
    bench.lab.gc(remove=True)
    tracker.send(bench.store, Bench(tmp_path / "store", toy_spec).run().experiment)
    run = Runs(bench.store).client.get_run(read_receipt(bench.store, attempt.step.key).run)
    assert run.data.metrics["loss"] < 2
