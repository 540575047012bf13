"""What tests share: where things are, and ways to run a spec."""

import getpass
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mbt_runner.capacity import Capacity
from mbt_runner.cli.preflight import upload
from mbt_runner.compiler import compile_spec
from mbt_runner.experiment import CellRecord, Experiment
from mbt_runner.graph import Graph
from mbt_runner.lab import Lab
from mbt_runner.pins import Pin
from mbt_runner.schedule import simulate
from mbt_runner.sources import Sources, size_from_name
from mbt_runner.spec.load import load_spec
from mbt_runner.spec.smoke import rehearsal
from mbt_stages.attempt import Attempt
from mbt_stages.engines.interface import Completion
from mbt_stages.settings import digest
from mbt_stages.stages import STAGES, check
from mbt_stages.store import Store
from mbt_stages.worker import Worker

ROOT = Path(__file__).parent.parent
SPECS = ROOT / "specs"
MBT_RUN = str(Path(sys.executable).with_name("mbt-run"))
PLAIN_MBT_RUN = os.environ.get("MBT_TEST_PLAIN", MBT_RUN)
"""Of an install with no extra, where there is one."""
NO_GPU = Capacity.alike(0, 0)
EIGHT_GPUS = Capacity.alike(8, 80)


def lacking(resource, reason):
    """Skips the test, unless MBT_TEST_REQUIRE lists the resource."""
    if resource in os.environ.get("MBT_TEST_REQUIRE", "").split(","):
        pytest.fail(f"MBT_TEST_REQUIRE has {resource}, but: {reason}")
    pytest.skip(reason)


def read_jsonl(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_toy_spec(folder, toy_model):
    """A spec on the toy model, whose questions all have the answer "yes"."""
    for name, count in (("train", 16), ("test", 12)):
        rows = [
            {"id": f"{name}{i}", "question": "no " * i + "maybe", "answer": "yes", "context": [["T", ["yes"]]]}
            for i in range(count)
        ]
        write_jsonl(folder / f"{name}.jsonl", rows)
    (folder / "student.jinja").write_text("{{ question }}")
    (folder / "toy.yaml").write_text(f"""\
runtime: local
students: {{toy: {{model: {toy_model}, dtype: float32}}}}
teacher: {{model: {toy_model}, dtype: float32, max_tokens: 48}}
datasets: {{train: {{path: train.jsonl}}, test: {{path: test.jsonl}}}}
train: train
overlap: allow
evaluate: [test]
methods: [base, mbt-s-sft]
prompts: {{student: student.jinja}}
decoding: {{max_tokens: 24}}
drafts: {{max_tokens: 24}}
sft: {{batch_size: 4, epochs: 10, learning_rate: 1e-2}}
grpo: {{steps: 2, batch_size: 4, update_size: 2, group_size: 8, max_tokens: 12}}
""")
    return folder / "toy.yaml"


def small(toy_spec, scale, teacher=True):
    """The settings that shrink another spec to the toy's models, data and training."""
    toy = load_spec(toy_spec).spec.model_dump(exclude_unset=True)
    model = toy.pop("students")["toy"]
    toy |= {
        "students": {scale: model},
        "judge": {**model, "context": None},
        "teacher": {**toy["teacher"], "context": None, "temperature": 1},
    }
    left = {"name", "methods", *(() if teacher else ("teacher", "judge"))}
    return [f"{name}={json.dumps(value)}" for name, value in toy.items() if name not in left]


def mbt_run(*arguments, program=MBT_RUN, **options):
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def eventually(look, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := look()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(pause)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def fixed_pin(kind, repo, revision):
    return Pin(commit=f"commit-of-{revision}", size=size_from_name(repo))


def compiled(spec, *settings, capacity=EIGHT_GPUS):
    """The experiment of a spec, with no hub."""
    loaded = load_spec(spec, settings)
    return compile_spec(loaded, loaded.cells, Sources(fixed_pin), capacity)


def compiled_for(lab, spec, *settings, smoke=False):
    """With its files uploaded."""
    loaded = load_spec(spec, settings)
    loaded = rehearsal(loaded) if smoke else loaded
    sources = Sources(lambda *wanted: lab.pin(*wanted, update=False, keep=True, names=[loaded.name]))
    experiment = compile_spec(loaded, loaded.cells, sources, lab.capacity())
    upload(lab, sources.files)
    return experiment


def trivial_experiment(name, length):
    """A chain of real steps that have nothing to do, and each need a Job."""
    graph, keys = Graph(), [f"check-{digest(name, number)}" for number in range(length)]
    for number, key in enumerate(keys):
        graph.add(f"{name}/{number}", check.STAGE, check.Check(prompts=[]), {}, key=key)
        graph.steps[key].after = keys[:number][-1:]
    cell = CellRecord(scale="s", method="m", seed=0, params={}, steps=keys, checkpoint=None, evaluations={})
    return Experiment(name=name, spec_digest="", views=[], cells=[cell], steps=graph.steps)


class Script:
    """Answers by a function of the request, and remembers what it was asked."""

    def __init__(self, reply):
        self.reply, self.asked = reply, []

    def complete(self, requests, sampling):
        for request in requests:
            self.asked.append(request)
            yield Completion(request.id, **self.reply(request, sampling))


class Bench:
    """Applies a spec to a store, and runs its real stages in the test's own process."""

    def __init__(self, folder, spec, *settings, smoke=False, user=None):
        user = user or getpass.getuser()
        self.store = Store(folder)
        self.lab = Lab(self.store, lambda: NO_GPU)
        self.experiment = compiled_for(self.lab, spec, *settings, smoke=smoke)
        self.lab.apply(self.experiment, user, False)

    def step(self, ending):
        return next(step for step in self.experiment.steps.values() if step.name.endswith(ending))

    def run(self, *keys):
        """Runs these steps and all they need, or every step."""
        wanted = set(keys or self.experiment.steps)
        for step in reversed(self.experiment.wanted_steps()):
            wanted.update(step.needs if step.key in wanted else ())
        steps = [step for step in self.experiment.wanted_steps() if step.key in wanted]
        for job in simulate([steps], self.store.finished(), "test", NO_GPU.pools):
            self.store.add_job(job)
            is_fine = Worker(self.store, job).run()
            self.store.close_job(job.name)
            if not is_fine:
                break
        return self

    def report(self):
        return self.lab.report(self.experiment)

    def failures(self):
        return [failure.message for attempts in self.store.failures().values() for failure in attempts.values()]

    def rows(self, ending):
        assert not self.failures()
        return list(self.store.rows(self.step(ending).key))

    def attempt(self, ending, name="1", engine=None):
        """A step's settings, and a new attempt at it with its inputs ready."""
        step = self.step(ending)
        if step.needs:
            self.run(*step.needs)
        assert not self.failures()
        attempt = Attempt(self.store, "test", step, self.store.attempts(step.key) / name, lambda: engine)
        attempt.output.mkdir(parents=True)
        return STAGES[step.stage].settings.model_validate(step.settings), attempt


def weights_of(folder):
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")
