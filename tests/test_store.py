import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbt_runner.lab import Lab
from mbt_stages.errors import UserError
from mbt_stages.files import read_lines
from mbt_stages.store import Store
from mbt_stages.work import Job
from mbt_stages.worker import Worker
from support import NO_GPU, Bench


def test_of_two_attempts_the_first_to_publish_wins(toy_spec, tmp_path):
    bench = Bench(tmp_path / "store", toy_spec)
    key = bench.step("data/test").key
    manifest = bench.run(key).store.manifest(key)
    late = bench.store.attempts(key) / "late"
    late.mkdir(parents=True)
    (late / "rows.parquet").write_text("other content")
    bench.store.publish(late, manifest.model_copy(update={"seconds": -1}))
    assert bench.store.manifest(key) == manifest
    assert len(bench.rows("data/test")) == 12
    assert (tmp_path / "store/experiments/toy/steps/data.test/rows.parquet").exists()


@given(st.lists(st.dictionaries(st.text(), st.text()), max_size=4), st.integers(0, 200))
def test_a_journal_cut_anywhere_gives_the_rows_before_the_cut(tmp_path_factory, rows, length):
    journal = tmp_path_factory.mktemp("journal") / "rows.jsonl"
    kept = "".join(json.dumps(row) + "\n" for row in rows)[:length]
    journal.write_text(kept)
    read = list(read_lines([journal]))
    assert read == rows[: len(read)]
    assert len(read) >= kept.count("\n")


def test_a_store_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "store.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="has format 99"):
        Store(tmp_path)


def test_a_container_refuses_work_for_another_stage_version(toy_spec, tmp_path):
    bench = Bench(tmp_path / "store", toy_spec)
    stale, fine = bench.step("data/test").model_copy(update={"version": 0}), bench.step("data/train")
    assert not Worker(bench.store, Job(name="job", steps=[stale, fine])).run()
    assert bench.store.finished() == {fine.key}
    assert "another version of the load stage" in bench.failures()[0]


def test_an_engine_that_cannot_start_is_tried_once_a_job_and_says_why(toy_spec, tmp_path, monkeypatch):
    lines = ["echo >> $0.starts", "echo 'ValueError: no free memory'", "echo 'RuntimeError: See root cause above.'"]
    (tmp_path / "vllm").write_text("\n".join(["#!/bin/sh", *lines, "exit 1"]))
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    bench = Bench(tmp_path / "store", toy_spec, "students.toy.engine=vllm", "methods=[base, prompt]").run()
    assert (
        bench.failures() == ["RuntimeError: vLLM exited with status 1 while starting. ValueError: no free memory"] * 2
    )
    assert (tmp_path / "vllm.starts").read_text() == "\n"


def test_an_upload_appears_only_whole_and_right(tmp_path):
    lab, sha = Lab(Store(tmp_path), lambda: NO_GPU), hashlib.sha256(b"abcdef").hexdigest()
    with pytest.raises(UserError, match="changed while"):
        lab.upload(sha, "one", 0, b"abcdeX", last=True)
    for offset, part in ((0, b"abc"), (3, b"de"), (3, b"de")):
        lab.upload(sha, "two", offset, part, last=False)
    assert lab.missing_files([sha]) == [sha]
    lab.upload(sha, "two", 5, b"f", last=True)
    assert Store(tmp_path).blob(sha).read_bytes() == b"abcdef"
