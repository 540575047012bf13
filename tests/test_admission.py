"""What `apply` refuses before any GPU is taken, and how users share a name."""

import json
import shutil
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from mbt_k8s.site import Site
from mbt_runner.experiment import Experiment
from mbt_runner.lab import Lab
from mbt_runner.pins import Pin
from mbt_runner.prepare import prepared
from mbt_runner.ready import downstream
from mbt_stages.errors import UserError
from mbt_stages.prompts import Conversation, Turn
from mbt_stages.store import Store
from support import EIGHT_GPUS, NO_GPU, SPECS, Bench, compiled, compiled_for


def checked(folder, spec, *settings):
    bench = Bench(folder, spec, *settings)
    bench.experiment = prepared(bench.experiment, bench.store.finished(), bench.lab.history().checked, False)
    return bench.run(bench.step("check/prompts").key)


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        (["methods=[base]", "students.toy.context=15"], ""),
        (["methods=[base]", "students.toy.context=14"], "test/answer: 1 of 12 prompts are too long"),
        (["methods=[base]", "students.toy.context=14", "max_failed_share=0.1"], ""),
        (["teacher.context=30"], "teacher/synthesize: 16 of 16 prompts are too long"),
        (["methods=[base, mbt-r, limopro, tokenskip]", "judge={model: TOY}", "metrics=[llm, mqi]"], ""),
        (["methods=[base]", "judge={model: TOY, context: 9}"], "test/judge: 12 of 12 prompts"),
        (["sft.max_length=3"], "or `sft.max_length`"),
        (["methods=[grpo]", "grpo.max_tokens=509"], ""),
        (["methods=[grpo]", "grpo.max_tokens=510"], "or lower `grpo.max_tokens`"),
        (["students.toy.context=9999"], "holds 512 tokens"),
    ],
)
def test_prompts_are_tried_by_the_rule_of_the_step_that_will_send_them(toy_spec, toy_model, tmp_path, settings, fault):
    settings = [*settings, "limopro.model=TOY", "tokenskip.model=TOY"]
    bench = checked(tmp_path / "store", toy_spec, *(text.replace("TOY", str(toy_model)) for text in settings))
    assert [fault in failure for failure in bench.failures()] == [True] * bool(fault)
    assert not any(bench.experiment.steps[key].model for key in bench.store.finished())


def test_every_gpu_waits_for_the_downloads_the_data_and_the_check_and_no_key_changes():
    experiment = compiled(SPECS / "table1.yaml")
    steps = prepared(experiment, set(), set(), downloads=True).wanted_steps()
    first = [step for step in steps if step.stage in ("download", "load", "check")]
    assert [step.stage for step in first].count("download") == 3 + 3
    assert {step.key for step in steps if step.kind != "preparation"} == experiment.steps.keys()
    for early in first:
        assert not early.gpus
        assert {step.key for step in steps if step.gpus} <= downstream(steps, [early.key])
    assert prepared(experiment, experiment.steps.keys(), set(), downloads=True) == experiment


def test_prompts_that_have_passed_are_not_tried_again(toy_spec, tmp_path):
    bench = checked(tmp_path / "store", toy_spec)
    again = compiled_for(bench.lab, toy_spec, "seeds=[0, 1]")
    assert prepared(again, bench.store.finished(), bench.lab.history().checked, False) == again


def test_checkpoints_must_fit_the_free_space(tmp_path, monkeypatch):
    lab = Lab(Store(tmp_path), lambda: EIGHT_GPUS)
    experiment = compiled(SPECS / "table1.yaml", "methods=[mbt-s]", "scales=[4b]")
    needed = 8e9 * 2 * (1 + 12)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    with pytest.raises(UserError, match=r"need 194 GiB, and the store has 194 GiB free. Free space with `mbt-run gc`"):
        lab.apply(experiment, "ada", False)
    assert lab.names() == []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed))
    lab.apply(experiment, "ada", False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"name":"table1","spec', '"name":"../table1","spec'),
        ('"hub":"Qwen/Qwen3-4B"', '"hub":"/var/run/secrets"'),
        ('"hub":"dgslibisey/MuSiQue"', '"hub":"../../etc"'),
        ('"commit":"commit-of-main"', '"commit":"../../../etc"'),
        ('"files":null', json.dumps({"files": {"../x": "0" * 64}})[1:-1]),
        ('"blob":null', '"blob":"../../etc/passwd"'),
        ('"after":[]', '"after":["../../etc"]'),
        ('"kind":"plain"', '"kind":"training"'),
        ('"version":1', '"version":99'),
    ],
)
def test_an_experiment_that_was_tampered_with_is_refused(tmp_path, old, new):
    text = compiled(SPECS / "table1.yaml", "methods=[base]", "scales=[4b]").model_dump_json()
    assert old in text
    with pytest.raises((UserError, ValidationError)):
        Lab(Store(tmp_path / "s"), lambda: EIGHT_GPUS).apply(
            Experiment.model_validate_json(text.replace(old, new)), "a", False
        )
    assert not list(tmp_path.rglob("experiment.json"))


@pytest.fixture
def with_code(toy_model, tmp_path):
    folder = shutil.copytree(toy_model, tmp_path / "coded")
    (folder / "own.py").write_text(f"""\
import pathlib, transformers
pathlib.Path({str(tmp_path / "ran")!r}).touch()
class Config(transformers.LlamaConfig):
    model_type = "own"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
""")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    return folder


def test_a_models_code_runs_only_if_the_spec_asks(toy_spec, with_code, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = f"students.toy.model={with_code}"
    assert "give the model `trust_remote_code: true`" in checked(tmp_path / "a", toy_spec, model).failures()[0]
    assert not (tmp_path / "ran").exists()
    trusted = Bench(tmp_path / "b", toy_spec, model, "students.toy.trust_remote_code=true").run()
    assert (len(trusted.rows("mbt-s-sft/test/answer")), (tmp_path / "ran").exists()) == (12, True)


@pytest.mark.parametrize(
    ("site", "is_folder", "needs"),
    [
        (Site(), False, "allowRemoteCode"),
        (Site(allow_remote_code=True, allow_user_code=False), False, None),
        (Site(allow_remote_code=True, allow_user_code=False), True, "allowUserCode"),
    ],
)
def test_a_site_decides_whose_code_may_run(toy_model, tmp_path, site, is_folder, needs):
    student = f"students.4b={{model: {toy_model if is_folder else 'lab/coded'}, trust_remote_code: true}}"
    experiment = compiled(SPECS / "table1.yaml", "methods=[base]", "scales=[4b]", student)
    lab = Lab(Store(tmp_path), lambda: EIGHT_GPUS, site)
    if needs:
        with pytest.raises(UserError, match=needs):
            lab.apply(experiment, "ada", False)
    else:
        lab.apply(experiment, "ada", False)
    assert lab.names() == ["table1"] * (needs is None)


def test_those_who_apply_one_spec_share_its_name_and_another_spec_needs_force(toy_spec, tmp_path):
    lab = Lab(Store(tmp_path / "store"), lambda: NO_GPU)
    first, other = (compiled_for(lab, toy_spec, f"seeds=[{seed}]") for seed in (0, 1))
    for experiment, user in ((other, "ada"), (first, "ada"), (first, "bob")):
        lab.apply(experiment, user, False)
    assert (lab.cancel("toy", "ada", False), lab.status("toy").state) == (["bob"], "stopped")
    assert (lab.cancel("toy", "bob", False), lab.status("toy").state) == ([], "cancelled")
    with pytest.raises(UserError, match="ada applied another spec as 'toy'"):
        lab.apply(other, "bob", False)
    assert (lab.delete("toy", "bob", False), lab.experiment("toy")) == (["ada"], first)
    lab.apply(other, "bob", True)
    assert (lab.experiment("toy"), lab.delete("toy", "bob", False), lab.names()) == (other, [], [])


def test_a_part_of_a_colleagues_spec_does_not_replace_their_other_rows(tmp_path):
    lab = Lab(Store(tmp_path), lambda: EIGHT_GPUS)
    whole, part = (compiled(SPECS / "table1.yaml", "methods=[base]", *more) for more in ([], ["scales=[4b]"]))
    lab.apply(whole.wanting_only(part), "ada", False)
    with pytest.raises(UserError, match="ada applied another spec"):
        lab.apply(part, "bob", False)


def test_a_colleagues_update_does_not_move_an_applied_experiment(tmp_path, monkeypatch):
    lab, wanted = Lab(Store(tmp_path), lambda: EIGHT_GPUS), ("model", "Qwen/Qwen3-4B", "main")
    lab.apply(compiled(SPECS / "table1.yaml", "methods=[base]"), "ada", False)
    monkeypatch.setattr("mbt_runner.lab.look_up", lambda *_: Pin(commit="newer"))
    lab.pin(*wanted, update=True, keep=True, names=["bobs"])
    found = [
        lab.pin(*wanted, update, False, [name]).commit for update, name in [(0, "table1"), (0, "new"), (1, "table1")]
    ]
    assert found == ["commit-of-main", "newer", "newer"]


@pytest.mark.parametrize(
    "template", ["{{ env.HF_TOKEN }}", "{{ cycler.__init__.__globals__.os.environ }}", "{% include '/etc/passwd' %}"]
)
def test_a_template_reads_neither_the_environment_nor_files(template):
    with pytest.raises(UserError, match="A prompt template failed"):
        Conversation.of(Turn(role="user", template=template)).messages({"id": "1", "passages": []})
