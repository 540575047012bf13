"""The runner against a fake runtime, which is here to inject faults."""

import pytest

from mbt_k8s.diagnose import JobState
from mbt_runner.lab import Lab
from mbt_runner.runner import Runner
from mbt_stages.errors import UserError
from mbt_stages.store import Store
from mbt_stages.work import Manifest, Progress, Summary
from support import EIGHT_GPUS, SPECS, compiled


class World:
    capacity, prefix = EIGHT_GPUS, "fake"

    def __init__(self, folder):
        self.store, self.states, self.started = Store(folder), {}, []
        self.lab = Lab(self.store, lambda: EIGHT_GPUS)
        self.experiment = compiled(SPECS / "table1.yaml", "methods=[base]", "scales=[4b]")
        self.lab.apply(self.experiment)
        self.runner = Runner(self.store, self)

    def observe(self):
        return dict(self.states)

    def start(self, job):
        self.states[job.name] = JobState("running")
        self.started.append(job)

    def remove(self, name):
        del self.states[name]

    def tick(self):
        return self.runner.tick([self.experiment])

    def publish(self, step):
        output = self.store.attempts(step.key) / "1"
        output.mkdir(parents=True)
        manifest = Manifest(step=step, summary=Summary(rows=0), libraries={}, hardware={}, finished=0, seconds=0)
        self.store.publish(output, manifest)

    def end(self, phase, progress=None):
        job = next(job for job in reversed(self.started) if job.model is None)
        if progress:
            self.store.set_progress(job.name, progress)
        self.states[job.name] = JobState(phase, "It ran out of memory." if phase == "failed" else "")
        self.tick()

    def status(self, step):
        return next(found for found in self.lab.status("table1").steps if found.key == step.key)


@pytest.fixture
def world(tmp_path):
    made = World(tmp_path)
    made.tick()
    return made


def test_a_crash_is_charged_only_to_the_step_that_had_started(world):
    first, second, third = world.started[0].steps
    world.publish(first)
    for _ in range(3):
        assert world.status(second).state != "failed"
        world.end("failed", Progress(key=second.key))
    assert (world.status(second).state, world.status(third).state) == ("failed", "waiting")
    assert "out of memory" in world.status(second).detail
    assert list(world.store.failures()) == [second.key]
    assert [step.state for step in world.lab.status("table1").steps].count("blocked") == 3
    assert len({job.name for job in world.started}) == len(world.started)

    world.lab.apply(world.experiment)
    world.tick()
    assert world.started[-1].steps == [second]


def test_an_interruption_uses_up_no_attempts(world):
    for _ in range(5):
        world.end("failed", Progress(key="", interrupted=True))
    assert (len(world.started), world.store.failures()) == (6, {})


def test_a_job_that_never_gets_to_its_first_step_is_not_started_for_ever(world):
    for _ in range(9):
        world.end("failed")
    assert not world.tick()
    assert world.lab.status("table1").state == "failed"


def test_a_complete_job_finishes_no_step_and_its_records_may_show_late(world, monkeypatch):
    first, second, _ = world.started[0].steps
    world.publish(first)
    world.end("succeeded", Progress(key=second.key))
    assert world.started[0].name in world.states
    assert not world.store.failures()
    monkeypatch.setattr("mbt_runner.runner._LATE_RECORD_SECONDS", 0)
    world.tick()
    assert list(world.store.failures()) == [second.key]
    assert second in world.started[-1].steps


def test_a_restarted_runner_starts_nothing_twice(world):
    Runner(world.store, world).tick([world.experiment])
    assert len(world.started) == 1


def test_a_job_is_stopped_only_when_no_experiment_wants_any_of_its_steps(world):
    other = compiled(SPECS / "table1.yaml", "methods=[base]", "scales=[0.6b]", "evaluate=[2wiki]", "name=other")
    assert world.runner.tick([other])
    assert list(world.states) == [world.started[0].name]
    assert not world.runner.tick([])
    assert (world.states, world.store.failures()) == ({}, {})


def test_a_refused_job_fails_its_steps_at_once(tmp_path, monkeypatch):
    def refuse(job):
        raise UserError("refused")

    world = World(tmp_path)
    monkeypatch.setattr(world, "start", refuse)
    world.tick()
    assert not world.tick()
    assert {step.detail for step in world.lab.status("table1").steps if step.state == "failed"} == {"refused"}


def test_status_shows_a_fault_of_the_runner_until_it_has_passed(world):
    world.runner.report_fault("no API server")
    assert world.lab.status("table1").fault == "no API server"
    world.tick()
    assert not world.lab.status("table1").fault


def test_status_says_why_a_job_cannot_start(world):
    world.states[world.started[0].name] = JobState("pending", "its image cannot be pulled")
    world.tick()
    status = world.status(world.started[0].steps[0])
    assert (status.state, status.detail, status.stuck) == ("waiting", "its image cannot be pulled", True)
