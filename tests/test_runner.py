"""The runner against a fake runtime, which is here to inject faults."""

import pytest

from mbt_k8s.diagnose import JobState
from mbt_k8s.errors import ClusterError
from mbt_runner.lab import Lab
from mbt_runner.runner import Runner
from mbt_stages.errors import UserError
from mbt_stages.files import write_record
from mbt_stages.progress import Failure, Progress, Tally
from mbt_stages.store import Store
from mbt_stages.work import Manifest, Summary
from support import EIGHT_GPUS, SPECS, compiled


class World:
    capacity, prefix, revision, stall_seconds = EIGHT_GPUS, "fake", "", 3600

    def __init__(self, folder):
        self.store, self.states, self.started = Store(folder), {}, []
        self.lab = Lab(self.store, lambda: EIGHT_GPUS)
        self.experiment = compiled(SPECS / "table1.yaml", "methods=[base]", "scales=[4b]")
        self.lab.apply(self.experiment, "ada", False)
        self.runner = Runner(self.store, self)

    def observe(self):
        return dict(self.states)

    def start(self, job):
        self.states[job.name] = JobState("running")
        self.started.append(job)

    def remove(self, name):
        del self.states[name]
        return True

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

    def load_data(self, *settings):
        self.experiment = compiled(SPECS / "table1.yaml", "methods=[base]", "scales=[4b]", *settings)
        for step in self.started[0].steps:
            self.publish(step)
        self.end("succeeded")
        return self.started[-1]

    def status(self, step):
        return next(found for found in self.lab.status("table1").steps if found.key == step.key)


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr("mbt_runner.ready._REST_SECONDS", (0, 0))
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

    world.lab.apply(world.experiment, "ada", False)
    world.tick()
    assert world.started[-1].steps == [second]


def test_an_interruption_uses_up_no_attempts(world):
    for _ in range(5):
        world.end("interrupted")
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
    monkeypatch.setattr("mbt_runner.endings.LATE_SECONDS", 0)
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


def test_status_shows_a_fault_of_the_runner_until_it_has_passed(world, monkeypatch):
    def fail():
        raise ClusterError("no API server")

    with monkeypatch.context() as patch:
        patch.setattr(world, "observe", fail)
        assert world.tick()
    assert "no API server" in world.lab.status("table1").fault
    world.tick()
    assert not world.lab.status("table1").fault


def test_status_says_why_a_job_cannot_start(world):
    world.states[world.started[0].name] = JobState("pending", "its image cannot be pulled")
    world.tick()
    status = world.status(world.started[0].steps[0])
    assert (status.state, status.detail, status.stuck) == ("waiting", "its image cannot be pulled", True)


def test_a_job_that_has_not_started_follows_the_site_and_one_that_runs_is_left(world):
    world.revision = "upgraded"
    world.tick()
    assert len(world.started) == 1
    world.states[world.started[0].name] = JobState("pending", "its image cannot be pulled")
    world.tick()
    assert ([job.site for job in world.started], world.store.failures()) == (["", "upgraded"], {})


def test_a_job_on_a_lost_node_holds_its_gpus_only_for_a_while(world, monkeypatch):
    job = world.load_data("students.4b.gpus=8")
    world.states[job.name] = JobState("leaving")
    world.tick()
    assert (job.gpus, world.started[-1]) == (8, job)
    monkeypatch.setattr("mbt_runner.runner._LEAVING_SECONDS", 0)
    world.tick()
    assert (world.started[-1].steps, world.started[-1].name != job.name) == (job.steps, True)


def test_a_long_generation_makes_room_for_another_experiment_at_no_charge(world, monkeypatch):
    job = world.load_data(seeds := f"seeds={list(range(20))}")
    both = [world.experiment, compiled(SPECS / "table1.yaml", "methods=[base]", "scales=[1.7b]", "name=other", seeds)]
    monkeypatch.setattr("mbt_runner.runner._SURVEY_SECONDS", 0)
    world.runner.tick(both)
    assert world.started[-1] == job
    monkeypatch.setattr("mbt_runner.runner._RESIZE_SECONDS", 0)
    for _ in range(4):
        world.runner.tick(both)
    assert [(job.model.weights.name[-4:], job.gpus) for job in world.started[1:]] == [
        ("3-4B", 8),
        ("1.7B", 4),
        ("3-4B", 4),
    ]
    assert not world.store.failures()


def test_status_adds_up_replicas_and_attempts(world):
    job = world.load_data()
    step = job.steps[0]
    for folder, name, pod, done in [("1", "earlier", 0, 100), ("2", job.name, 0, 400), ("3", job.name, 1, 300)]:
        inherited = 100 * (name == job.name)
        tally = Tally(job=name, pod=pod, gpu_seconds=1800, done=done, inherited=inherited, total=1600, rate=5)
        write_record(world.store.attempts(step.key) / folder / f"tally-{pod}.json", tally)
        world.store.set_progress(job.name, Progress(key=step.key), pod)
    world.tick()
    found, whole = world.status(step), world.lab.status("table1")
    assert (found.state, found.done, found.total, found.seconds_left, whole.gpu_hours) == (
        "running",
        600,
        1600,
        100,
        1.5,
    )
    assert whole.seconds_left >= 100


def test_a_step_that_reads_the_hub_rests_before_it_is_tried_again(world, monkeypatch):
    first, *others = world.started[0].steps
    for step in others:
        world.publish(step)
    with monkeypatch.context() as patch:
        patch.setattr("mbt_runner.ready._REST_SECONDS", (60, 60))
        world.end("failed", Progress(key=first.key))
        assert [job for job in world.started[1:] if first in job.steps] == []
        assert (world.status(first).state, "Attempt 2 of 3" in world.status(first).detail) == ("waiting", True)
    world.tick()
    assert world.started[-1].steps == [first]


def test_a_node_that_turns_pods_away_uses_up_no_attempts(world):
    for _ in range(5):
        world.states[world.started[-1].name] = JobState("failed", "The node failed it.", cause="node")
        world.tick()
    details = {world.status(step).detail for step in world.started[0].steps}
    assert details == {"Attempt 1 of 3, after: The node failed it."}


def test_a_pods_own_verdict_stands_even_if_it_shows_late(world, monkeypatch):
    job, own = world.started[0], Failure(message="Raise the context.", permanent=True)
    world.store.record_failure(job.steps[0].key, job.name, own)
    with monkeypatch.context() as patch:
        patch.setattr(world.store, "failures", dict)
        world.end("failed", Progress(key=job.steps[0].key))
    assert world.store.failures()[job.steps[0].key][job.name] == own


def test_a_job_that_a_policy_refuses_holds_up_no_other(world, monkeypatch):
    def start(job):
        if job.model.weights.name.endswith("4B"):
            raise ClusterError("denied by a webhook")
        World.start(world, job)

    monkeypatch.setattr(world, "start", start)
    assert world.load_data("scales=[0.6b, 4b]").model.weights.name.endswith("0.6B")
    assert "denied by a webhook" in world.lab.status("table1").fault


def test_applying_other_steps_says_which_running_ones_stop(world):
    job = world.load_data()
    other = compiled(SPECS / "table1.yaml", "methods=[base]", "scales=[4b]", "seeds=[1]")
    assert world.lab.apply(world.experiment, "ada", False) == []
    assert world.lab.apply(other, "ada", False) == [step.name for step in job.steps]
