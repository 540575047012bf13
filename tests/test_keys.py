import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbt_stages.settings import digest, row_seed
from support import NO_GPU, SPECS, compiled

TABLE1 = SPECS / "table1.yaml"


def new_steps(*changes, before=()):
    known = compiled(TABLE1, *before).steps
    return {step.name: step for key, step in compiled(TABLE1, *before, *changes).steps.items() if key not in known}


def test_the_keys_of_a_fixed_spec_never_move():
    """If this fails, every lab's results would be computed again. Do that only on purpose, and say so."""
    keys = {step.name: key for key, step in compiled(TABLE1).steps.items()}
    assert keys["teacher/synthesize"] == "generate-ab22b1e641e7b1e290568cf1"
    assert keys["4b/mbt-r/2wiki/judge"] == "judge-800bef25673ad5c255c1e78c"
    assert digest(sorted(keys.values())) == "655d549a81e28e1cc9401281"


def test_work_that_cells_share_is_one_step():
    names = [step.name for step in compiled(TABLE1, "seeds=[0, 1]").steps.values() if step.stage == "generate"]
    shared = {
        "teacher/synthesize",
        "teacher/solve",
        "teacher/draft",
        *(f"{s}/{n}" for s in ("0.6b", "1.7b", "4b") for n in ("draft", "rewrite")),
    }
    assert sorted(name for name in names if not name.endswith("/answer")) == sorted(shared)


def test_a_new_learning_rate_reruns_no_generation_of_training_data():
    steps = new_steps("sft.learning_rate=1e-5")
    assert {name.rpartition("/")[2] for name in steps} == {"sft", "grpo", "answer", "score", "judge"}
    assert {name.split("/")[1] for name in steps} == {"rs", "tokenskip", "limopro", "mbt-s", "mbt-r"}


def test_a_new_scale_or_seed_reruns_no_synthesis():
    assert {name.split("/")[0] for name in new_steps("scales=[0.6b, 1.7b, 4b, 8b]")} == {"8b"}
    assert {name.split("/")[2] for name in new_steps("seeds=[0, 1]")} == {"seed1"}


def test_the_sft_only_method_reuses_the_full_methods_sft():
    assert {step.stage for step in new_steps("methods=[mbt-s-sft]").values()} == {"generate", "score", "judge"}


def test_a_changed_prompt_reruns_only_what_depends_on_it(tmp_path):
    (tmp_path / "p.jinja").write_text("{{ draft }}")
    steps = new_steps(f"prompts.rewrite={tmp_path}/p.jinja")
    assert {name.split("/")[1] for name in steps} == {"rewrite", "mbt-r"}


def test_evaluation_settings_rerun_no_training():
    assert {step.stage for step in new_steps("decoding.temperature=0").values()} == {"generate", "score", "judge"}
    assert {step.stage for step in new_steps("judge.revision=v2").values()} == {"judge"}


@pytest.mark.parametrize(
    "change",
    [
        "name=other",
        "across=scales",
        "methods.3.group=Baselines",
        "teacher.gpus=8",
        "students.4b.engine=transformers",
        "judge.engine_options.max_num_seqs=8",
        "sft={gpus: 2, micro_batch_tokens: 4096, checkpoint_minutes: 1}",
        "grpo={rollout_memory: 0.2, temperature: 1}",
        "methods.0.label=Vanilla",
        "max_failed_share=0.5",
        "metrics=[llm, len]",
    ],
)
def test_what_cannot_change_a_result_changes_no_key(change):
    assert not new_steps(change)


@pytest.mark.parametrize(
    "change",
    [
        "teacher.dtype=float32",
        "teacher.quantization=fp8",
        "teacher.context=16384",
        "teacher.reasoning_effort=low",
        "students.4b.revision=v2",
        "datasets.2wiki.revision=v2",
        "datasets.2wiki.limit=100",
        "drafts.top_k=5",
        "grpo.kl_coefficient=0.04",
        "data_seed=1",
        "drop_leaks=true",
        "limopro.drop=0.3",
        "tokenskip.ratio=0.5",
        "tokenskip.model=lab/other",
        "scorer=musique",
    ],
)
def test_what_can_change_a_result_changes_keys(change):
    assert new_steps(change)


def test_hardware_changes_no_key():
    assert list(compiled(TABLE1).steps) == list(compiled(TABLE1, capacity=NO_GPU).steps)


def test_files_and_folders_are_keyed_by_content_and_not_by_path(toy_spec, toy_model, tmp_path):
    before = compiled(toy_spec).steps
    model = shutil.copytree(toy_model, tmp_path / "renamed")
    data = shutil.copy(tmp_path / "test.jsonl", tmp_path / "other.jsonl")
    moved = [f"students.toy.model={model}", f"datasets.test.path={data}"]
    assert list(compiled(toy_spec, *moved).steps) == list(before)
    (model / "chat_template.jinja").write_text("changed")
    data.write_text(data.read_text().replace("yes", "no"))
    kept = {step.name for key, step in compiled(toy_spec, *moved).steps.items() if key in before}
    assert kept == {"data/train", "teacher/synthesize", "toy/mbt-s-sft/select"}


@given(st.dictionaries(st.text(), st.integers() | st.text()))
def test_a_digest_ignores_the_order_of_keys_and_nothing_else(settings):
    assert digest(settings) == digest(dict(reversed(settings.items())))
    assert digest(settings) != digest({**settings, "more": None})


@given(st.sets(st.tuples(st.integers(0, 99), st.text("0123", max_size=3), st.integers(0, 8)), max_size=30))
def test_neighbouring_rows_and_seeds_never_share_a_seed(rows):
    seeds = {row_seed(*row) for row in rows}
    assert len(seeds) == len(rows)
    assert all(0 <= seed < 2**63 for seed in seeds)
