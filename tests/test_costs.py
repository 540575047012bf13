import json
import os

import pytest

from mbt_runner import hashes
from mbt_runner.estimate import History, estimates
from mbt_stages.files import write_record
from mbt_stages.store import MANIFEST, sha256
from support import SPECS, Bench, compiled, mbt_run


def planned(spec, folder, *arguments):
    plan = json.loads(mbt_run("plan", spec, "--json", *arguments, cwd=folder).stdout)
    return {step["name"]: step["estimate"] for step in plan["steps"] if step["estimate"]}, plan["estimated_gpu_hours"]


def test_the_model_follows_rows_sizes_and_settings():
    def hours(*changes):
        steps = compiled(SPECS / "table1.yaml", *changes).wanted_steps()
        found = estimates(steps, History())
        assert all(found[step.key].gpu_hours == step.gpu_hours for step in steps if step.model)
        return {step.name: step.gpu_hours for step in steps}

    whole, part = hours(), hours("datasets.hotpotqa-train.limit=9045", "grpo.steps=30", "sft.epochs=2")
    assert part["teacher/synthesize"] == pytest.approx(whole["teacher/synthesize"] / 10, rel=1e-3)
    assert part["4b/mbt-s/sft"] == pytest.approx(whole["4b/mbt-s/sft"] / 5, rel=1e-3)
    assert part["4b/grpo/grpo"] == pytest.approx(whole["4b/grpo/grpo"] / 2)
    # 90,447 rows of 2,150 tokens, at 6 operations for each of 4 billion parameters and 300 TFLOP/s.
    assert whole["4b/mbt-s/sft"] == pytest.approx(90_447 * 2150 * 6 * 4e9 / 300e12 / 3600)


def test_plan_takes_its_pace_from_a_smoke_run_and_says_so(toy_spec, tmp_path):
    before, total = planned(toy_spec, tmp_path)
    assert {estimate["basis"] for estimate in before.values()} == {"model"}
    assert total > sum(estimate["gpu_hours"] for estimate in before.values())

    smoke = Bench(tmp_path / ".mbt", toy_spec, smoke=True).run()
    after, _ = planned(toy_spec, tmp_path)
    assert {estimate["basis"] for estimate in after.values()} == {"throughput"}
    sft, answer = (smoke.store.manifest(smoke.step(name).key) for name in ("/sft", "base/test/answer"))
    assert 0 < sft.gpu_seconds < sft.seconds
    # Two updates of 4 rows were timed. The real run has 10 epochs of at most 16.
    assert after["toy/mbt-s-sft/sft"]["measured_on"] == 8
    assert after["toy/mbt-s-sft/sft"]["gpu_hours"] == pytest.approx(sft.gpu_seconds * 160 / 8 / 3600)
    assert after["toy/base/test/answer"]["gpu_hours"] == pytest.approx(answer.gpu_seconds / 3600)
    text = mbt_run("plan", toy_spec, cwd=tmp_path).stdout
    assert "GPU-hours, at the pace of 8 rows on a CPU" in text
    assert "Steps at the pace of a finished one: 4. Steps modelled for an H100: 0." in text

    write_record(smoke.store.step(sft.step.key) / MANIFEST, sft.model_copy(update={"hardware": {"gpu": "H100"}}))
    text = mbt_run("plan", toy_spec, cwd=tmp_path).stdout
    assert "at the pace of 8 rows, which errs high (under 0.1 GPU-hours modelled)" in text
    assert "1 of those paces are of too few rows to fill a GPU" in text

    Bench(tmp_path / ".mbt", toy_spec).run()
    assert planned(toy_spec, tmp_path) == ({}, 0)


def test_a_resumed_step_records_the_time_of_all_its_rows(toy_spec, tmp_path, monkeypatch):
    _, attempt = Bench(tmp_path / "store", toy_spec).attempt("base/test/answer")
    for done, now in ((60, 500), (70, 501), (100, 520)):
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        attempt.progress(done, 100)
    assert attempt.working_seconds == pytest.approx(50)


def test_the_table_that_apply_ends_with_is_kept_until_a_result_or_the_spec_changes(toy_spec, tmp_path, monkeypatch):
    bench = Bench(tmp_path / "store", toy_spec)
    partial = bench.run(bench.step("base/test/score").key).lab.outcome("toy")
    assert bench.run().lab.outcome("toy") == bench.report() != partial
    with monkeypatch.context() as patch:
        patch.delattr("mbt_runner.report.results.Results")
        assert len(bench.lab.outcome("toy").results[0].rows) == 2
    changed = Bench(tmp_path / "store", toy_spec, "metrics=[len]")
    assert changed.lab.outcome("toy") == changed.report() != bench.report()


def test_a_large_file_is_hashed_once_and_again_after_any_change(tmp_path, monkeypatch):
    read, path = [], tmp_path / "model.safetensors"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hashes, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(hashes, "sha256", lambda path: read.append(path) or sha256(path))
    path.write_bytes(bytes(2**23))
    assert hashes.remembered_sha256(path) == hashes.remembered_sha256(path) == sha256(path)
    assert len(read) == 1
    before = path.stat()
    path.write_bytes(b"x" * 2**23)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hashes.remembered_sha256(path) == sha256(path)
