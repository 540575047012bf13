import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbt_runner.spec.layers import merge
from mbt_runner.spec.load import load_spec
from mbt_runner.spec.narrow import narrow
from mbt_stages.errors import UserError
from support import SPECS, compiled

SPEC = """\
students: {0.6b: Qwen/Qwen3-0.6B, 4B: Qwen/Qwen3-4B}
teacher: {model: lab/teacher, reasoning_effort: high}
datasets:
  qa: {hub: lab/qa, config: c, split: train}
train: qa
evaluate: [qa]
methods:
  - base
  - {method: mbt, formulation: s}
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, *settings):
        (tmp_path / "spec.yaml").write_text(text)
        return load_spec(tmp_path / "spec.yaml", settings)

    return write_and_load


def labels(loaded):
    return list(dict.fromkeys(cell.label for cell in loaded.cells))


@pytest.mark.parametrize("path", sorted(SPECS.glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_spec_loads(path):
    assert load_spec(path, runnable=False).spec.students


def test_cells_are_scales_by_methods_by_seeds(load):
    loaded = load(SPEC + "  - {method: RS, scales: [4b]}\nseeds: [0, 7]")
    rows = [("0.6b", "base"), ("0.6b", "mbt-s"), ("4b", "base"), ("4b", "mbt-s"), ("4b", "rs")]
    assert [(cell.scale, cell.label, cell.seed) for cell in loaded.cells] == [(*r, s) for r in rows for s in (0, 7)]


def test_labels_are_the_papers(load):
    entries = """\
  - {method: MBT, formulation: R, grpo: false}
  - {method: mbt-s, grpo: false}
  - mbt
  - {method: rs, grpo: true}
  - {method: prompt, label: "no"}
  - {method: rs, sweep: {sft.learning_rate: [1e-5, 3e-4], sft.batch_size: [64]}}
formulation: r
"""
    swept = ["rs lr=1e-5 batch=64", "rs lr=3e-4 batch=64"]
    assert labels(load(SPEC + entries))[2:] == ["mbt-r-sft", "mbt-s-sft", "mbt-r", "rs+grpo", "no", *swept]


def test_a_sweep_overrides_the_entry_which_overrides_the_top(load):
    entry = "  - {method: rs, sft: {epochs: 3, batch_size: 8}, sweep: {sft.batch_size: [4]}}\n"
    sft = load(SPEC + entry + "sft: {learning_rate: 2e-5, epochs: 2}").cells[2].sft
    assert (sft.learning_rate, sft.epochs, sft.batch_size, sft.max_grad_norm) == (2e-5, 3, 4, 0.3)


def test_extends_merges_mappings_replaces_lists_and_keeps_each_files_paths(tmp_path, load):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/qa.jsonl").touch()
    (tmp_path / "lab/base.yaml").write_text(
        SPEC.replace("{hub: lab/qa, config: c, split: train}", "{path: qa.jsonl}") + "name: x"
    )
    spec = load("extends: lab/base.yaml\nmethods: [rs]\nstudents: {4b: {gpus: 2}}\ndatasets: {qa: {limit: 5}}").spec
    assert [entry.method for entry in spec.methods] == ["rs"]
    assert (spec.students["4b"].model, spec.students["4b"].gpus, len(spec.students)) == ("Qwen/Qwen3-4B", 2, 2)
    assert (spec.datasets["qa"].path, spec.datasets["qa"].limit) == (str(tmp_path / "lab/qa.jsonl"), 5)
    assert spec.name == "spec"


def test_set_reaches_scales_with_dots_list_items_and_sweeps(load, tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    (tmp_path / "cwd/own.json").touch()
    monkeypatch.chdir(tmp_path / "cwd")
    changes = ["students.0.6B.gpus=2", "methods.1.sweep.sft.epochs=[2]", "methods.0.label=plain", "teacher=lab/other"]
    loaded = load(SPEC, *changes, "datasets.qa.path=own.json")
    assert loaded.spec.students["0.6b"].gpus == 2
    assert labels(loaded) == ["plain", "mbt-s sft.epochs=2"]
    assert (loaded.spec.teacher.model, loaded.spec.teacher.reasoning_effort) == ("lab/other", None)
    assert (loaded.spec.datasets["qa"].path, loaded.spec.datasets["qa"].hub) == (str(tmp_path / "cwd/own.json"), None)


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("sft:\n  learning_rat: 1", "spec.yaml:11: sft.learning_rat: unknown key. Did you mean 'learning_rate'?"),
        ("  - mbt-x", "spec.yaml:10: methods.2.method: unknown method 'mbt-x'. Did you mean"),
        ("  - mbt", "spec.yaml:10: methods.2: `mbt` needs a `formulation`"),
        ("  - base", "spec.yaml:10: methods.2: there is already a row named 'base'"),
        ("  - {method: rs, formulation: s}", "methods.2.formulation: it does not apply to `rs`"),
        ("  - {method: prompt, sft: {epochs: 2}}", "methods.2.sft: `prompt` does not use it"),
        (
            "  - {method: grpo, grpo: {stepz: 2}}",
            "spec.yaml:10: methods.2.grpo.stepz: unknown key. Did you mean 'steps'?",
        ),
        ("  - {method: rs, grpo: no}", "methods.2.grpo: should be true, false or a mapping"),
        ("  - {method: rs, grpo: 0}", "methods.2.grpo: should be true, false or a mapping"),
        ("  - {method: rs, sweep: {sft.epoch: [1]}}", "no such setting. Did you mean 'sft.epochs'?"),
        ("  - {method: rs, sweep: {sft.epochs: [0]}}", "methods.2.sweep.sft.epochs: should be greater than 0"),
        ("train: qa", 'spec.yaml:10: found duplicate key "train". Keep one'),
        ("scales: [0.6b, 4c]", "spec.yaml:10: scales.1: unknown scale '4c'"),
        ("seeds: [1, 1]", "seeds.1: the seed '1' is listed twice"),
        ("seeds: 3", "seeds: should be a list"),
        ("metrics: [llm]", "spec.yaml:10: metrics: `llm` needs a `judge`"),
        ("metrics: [included_correct]\ninclusion_judge: judge", "`included_correct` needs a `judge`"),
        ("  - {method: grpo, traces: released}", "methods.2.traces: `grpo` trains on no traces"),
        ("  - {method: rs, traces: gone.jsonl}", "spec.yaml:10: methods.2.traces.path: there is no file"),
        ("  - {method: rs, traces: {hub: a/b}}", "methods.2.traces: a hub dataset needs a `split`"),
        ("  - {method: rs, traces: released, drafts: {top_k: 1}}", "methods.2.drafts: `rs` does not use it"),
        ("  - {method: rs, drop_leaks: true}", "methods.2.drop_leaks: no writer of `rs`'s traces is shown the answer"),
        ("  - {method: rs, limopro: {drop: 0.2}}", "methods.2.limopro: `rs` does not use it"),
        ("tokenskip: {ratios: [50]}", "tokenskip.ratios.0: should be less than or equal to 1"),
        ("include: [gone.yaml]", "spec.yaml:10: include.0: there is no file"),
        ("include: [spec.yaml]", "an included spec cannot include others"),
        ("name: x.smoke", "is for a smoke run"),
        ("sft: {epochs: true}", "sft.epochs: should be a valid integer, not True"),
        ("sft: {learning_rate: .nan}", "sft.learning_rate: should be a finite number"),
        ("sft: {gpus: 3}", "spec.yaml:10: sft: `gpus` (3) must divide `batch_size` (128)"),
        ("grpo: {batch_size: 300}", "`update_size` (256) must divide `batch_size` (300)"),
        ("name: ../up", "name: use up to 63 letters"),
        ("judge: ./nowhere", "nowhere is not a model's folder"),
        ("prompts: {student: gone.jinja}", "spec.yaml:10: prompts.student: Cannot read"),
        ("extends: spec.yaml", "extends itself"),
        ("extends: gone.yaml", "gone.yaml does not exist"),
        ("sft:\n\tepochs: 2", "Use plain spaces"),
        ("sft: {epochs: '2'}", "sft.epochs: should be a number, with no quotes"),
        ("sft: {epochs: 2", "not valid YAML"),
        ("x: " + "[" * 50 + "]" * 50, "nested 16 deep"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9)), "50000 values"),
        (
            f"  - {{method: rs, sweep: {{sft.epochs: &n {[*range(1, 200)]}, sft.batch_size: *n}}}}",
            "10000 cells",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_by_file_line_and_field(load, addition, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(SPEC + addition)


def test_a_fault_is_traced_to_the_layer_that_has_it(tmp_path, load):
    (tmp_path / "base.yaml").write_text(SPEC + "sft: {epochs: 0}")
    with pytest.raises(UserError, match=r"base\.yaml:10: sft\.epochs"):
        load("extends: base.yaml\nsft: {batch_size: 2}", "sft.weight_decay=0")
    with pytest.raises(UserError, match=r"^--set sft\.epochs=x: sft\.epochs"):
        load("extends: base.yaml", "sft.epochs=x")


def test_what_a_method_or_metric_needs_is_asked_for_only_then(load):
    assert labels(load(SPEC, "methods=[base]", "teacher=null", "train=null")) == ["base"]
    for change, message in [("teacher=null", "needs a `teacher`"), ("train=null", "needs a `train`")]:
        with pytest.raises(UserError, match=message):
            load(SPEC, change)
    with pytest.raises(UserError, match="`aes_em` compares with `base`"):
        load(SPEC, "methods=[rs]", "metrics=[aes_em]")


def test_a_students_prompt_cannot_see_the_answer(tmp_path, load):
    (tmp_path / "p.jinja").write_text("{{ question }} {{ answer }}")
    with pytest.raises(UserError, match="uses `answer`, which this prompt is not given"):
        load(SPEC + "prompts: {student: p.jinja}")


def test_a_prompt_is_one_file_so_that_all_its_text_is_keyed(tmp_path, load):
    (tmp_path / "p.jinja").write_text("{% include 'other.jinja' %}")
    with pytest.raises(UserError, match="includes another template"):
        load(SPEC + "prompts: {student: p.jinja}")


def test_a_spec_and_prompt_saved_on_windows_give_the_same_keys(tmp_path):
    keys = []
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        (tmp_path / "p.jinja").write_text("é\n{{ question }}\n", encoding, newline=newline)
        (tmp_path / "spec.yaml").write_text(SPEC + "prompts: {student: p.jinja}\n", encoding, newline=newline)
        keys.append(list(compiled(tmp_path / "spec.yaml").steps))
    assert keys[0] == keys[1]


def test_included_specs_keep_their_tables_and_share_their_cells(tmp_path, load):
    (tmp_path / "a.yaml").write_text(SPEC + "title: First\nmetrics: [em]")
    (tmp_path / "b.yaml").write_text("extends: a.yaml\nmethods: [base, rs]\nscales: [4b]\nmetrics: [len]")
    loaded = load("include: [a.yaml, b.yaml]\nsft: {epochs: 3}", "seeds=[5]")
    assert [(view.heading, len(view.rows)) for view in loaded.views] == [("First", 4), ("b", 2)]
    assert (loaded.name, {(cell.sft.epochs, cell.seed) for cell in loaded.cells}) == ("spec", {(3, 5)})
    assert {cell.name: set(cell.metrics["qa"]) - {"no_answer"} for cell in loaded.cells if cell.scale == "4b"} == {
        "4b/base/seed5": {"em", "len"},
        "4b/mbt-s/seed5": {"em"},
        "4b/rs/seed5": {"len"},
    }


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("sft: {epochs: 2}", "spec.yaml:1: include.1: its `sft` is not that of a."),
        ("methods: [{method: rs, label: base}]", "include.1: its row 'base' is not that of an earlier spec"),
        ("name: a", "there is already a spec named 'a'"),
        ("metrics: [emm]", "b.yaml:2: metrics.0: unknown metric"),
    ],
)
def test_included_specs_must_agree(tmp_path, load, other, message):
    (tmp_path / "a.yaml").write_text(SPEC)
    (tmp_path / "b.yaml").write_text(f"extends: a.yaml\n{other}")
    with pytest.raises(UserError, match=re.escape(message)):
        load("include: [a.yaml, b.yaml]")


def test_only_and_skip(load):
    views = load(SPEC, "methods=[base, {method: rs, label: RS, sweep: {sft.epochs: [1, 2]}}]", "metrics=[aes_em]").views
    first, second = ("4b", "RS sft.epochs=1"), ("4b", "RS sft.epochs=2")
    assert narrow(views, ["4B", "rs"], []) == {first, second}
    assert narrow(views, ["base", "rs sft.epochs=1"], ["0.6b"]) == {("4b", "base"), first}
    assert narrow(views, [], ["rs"]) == {("0.6b", "base"), ("4b", "base")}
    assert narrow(views, ["4b", "rs"], [], with_bases=True) == {("4b", "base"), first, second}
    assert narrow(views, ["4b"], ["base"], with_bases=True) == {first, second}
    with pytest.raises(UserError, match="Did you mean 'base'"):
        narrow(views, ["bsae"], [])


KEYS = st.sampled_from(
    [
        "students",
        "teacher",
        "datasets",
        "methods",
        "method",
        "model",
        "sft",
        "grpo",
        "sweep",
        "path",
        "hub",
        "prompts",
        "student",
        "scales",
        "0",
        "1",
        "qa",
        "4b",
        "seeds",
        "include",
        "traces",
        "tokenskip",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | KEYS | st.sampled_from(["", "~nobody/x", "\x00", "a" * 300]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_overlay_loads_or_gets_a_message_that_says_where(tmp_path_factory, overlay):
    folder = tmp_path_factory.mktemp("spec")
    (folder / "base.yaml").write_text(SPEC)
    (folder / "spec.yaml").write_text(json.dumps({"extends": "base.yaml", **overlay}))
    try:
        outcome = f"{len(load_spec(folder / 'spec.yaml').cells)} cells"
    except UserError as error:
        outcome = str(error)
    assert re.match(r"[1-9]\d* cells|.*\.yaml:\d+: ", outcome)


@given(st.dictionaries(KEYS, VALUES), st.dictionaries(KEYS, VALUES))
def test_merging_twice_is_merging_once(base, over):
    assert merge(merge(base, over), over) == merge(base, over)
