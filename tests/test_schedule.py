import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbt_runner.capacity import GIB, Capacity
from mbt_runner.schedule import downstream, name_job, next_jobs, simulate
from mbt_stages.errors import UserError
from mbt_stages.model import Model, Weights
from mbt_stages.work import Job, Step
from support import EIGHT_GPUS, NO_GPU, SPECS, compiled


def step(number, needs=(), model=None, kind=None, gpus=1, gathers=False, name=None, hours=0, replicas=1):
    return Step(
        key=f"step-{number:024}",
        name=name or str(number),
        stage="any",
        version=1,
        kind=kind or ("inference" if model else "plain"),
        settings={},
        inputs={str(need): f"step-{need:024}" for need in needs},
        model=model and Model(weights=Weights(name=model, size=1, hub=model)),
        gpus=gpus if model else 0,
        gathers=gathers,
        gpu_hours=hours,
        most_replicas=replicas,
    )


def started(experiments, finished, running, failed):
    return [job.steps for job in next_jobs(experiments, finished, running, failed, 8, 8)]


def test_table1_starts_each_model_as_seldom_as_it_can():
    jobs = simulate([compiled(SPECS / "table1.yaml").wanted_steps()], set(), "mbt")
    starts = Counter(job.model.weights.name for job in jobs if job.steps[0].kind == "inference")
    assert (starts.pop("openai/gpt-oss-120b"), starts.pop("google/gemma-4-31B-it")) == (2, 1)
    assert (len(starts), set(starts.values())) == (3 + 3 * 6, {1})


def test_the_judge_waits_for_steps_that_can_still_come_and_not_for_failed_ones():
    steps = [step(0, model="judge", gathers=True), step(1, model="a"), step(2, [1], "judge", gathers=True)]
    assert started([steps], set(), {steps[1].key}, set()) == []
    assert started([steps], set(), set(), {steps[1].key}) == [[steps[0]]]
    assert started([steps], {steps[1].key}, set(), set()) == [[steps[0], steps[2]]]


def test_the_judge_does_not_wait_for_another_experiment():
    mine, theirs = [step(0, model="judge", gathers=True)], [step(1, model="a"), step(2, [1], "judge", gathers=True)]
    assert started([mine, theirs], set(), {theirs[0].key}, set()) == [mine]


def test_a_shared_step_gets_the_gpus_that_were_asked_for_last():
    older, newer = [step(0, model="a", gpus=1)], [step(0, model="a", gpus=2)]
    assert started([older, newer], set(), set(), set()) == [newer]


def test_two_models_that_wait_for_each_other_both_start():
    steps = [
        step(n, needs, model, gathers=True)
        for n, needs, model in [(0, [], "a"), (1, [], "b"), (2, [1], "a"), (3, [0], "b")]
    ]
    assert len(started([steps], set(), set(), set())) == 2


@pytest.mark.parametrize(
    ("hours", "free", "budget", "gpus"),
    [(50, 8, 8, [8, 0]), (50, 4, 8, [0]), (50, 4, 4, [4, 0]), (0.1, 8, 8, [2, 1, 0]), (1.9, 3, 8, [2, 1, 0])],
)
def test_a_job_is_as_wide_as_its_work_is_worth_and_a_long_one_waits_for_that(hours, free, budget, gpus):
    steps = [step(0, model="a", gpus=2, hours=hours, replicas=4), step(1, model="b", hours=0.01), step(2)]
    assert [job.gpus for job in next_jobs([steps], set(), set(), set(), free, budget)] == gpus


def test_a_job_that_exceeds_the_budget_holds_up_no_other():
    steps = [step(0, model="a", gpus=16, hours=50), step(1, model="b")]
    assert started([steps], set(), set(), set()) == [steps[1:]]


@pytest.mark.parametrize(
    ("changes", "most"), [([], 4), (["teacher.replicas=3"], 3), (["teacher.engine=transformers"], 1)]
)
def test_the_teachers_job_fills_the_node_unless_the_spec_says_otherwise(changes, most):
    jobs = simulate([compiled(SPECS / "table1.yaml", *changes).wanted_steps()], set(), "mbt")
    assert {(job.replicas, job.gpus) for job in jobs if job.model and "oss" in job.model.weights.name} == {
        (most, 2 * most)
    }


@st.composite
def graphs(draw):
    steps = []
    for number in range(draw(st.integers(1, 14))):
        needs = draw(st.sets(st.integers(0, number - 1), max_size=2)) if number else ()
        model = draw(st.sampled_from([None, "a", "b", "c"]))
        kind = "training" if model == "c" else None
        gpus, gathers = draw(st.integers(1, 4)), draw(st.booleans()) and not kind
        hours, replicas = draw(st.sampled_from([0, 1, 50])), 1 if kind else draw(st.sampled_from([1, 8]))
        steps.append(step(number, needs, model, kind, gpus, gathers, hours=hours, replicas=replicas))
    return steps


@given(graphs(), st.randoms(use_true_random=False))
def test_invariants_hold_under_random_ends_and_failures(steps, random):
    experiments = [steps[: random.randint(0, len(steps))], steps]
    finished, failed, live, started = set(), set(), [], []
    while True:
        running = {step.key for job in live for step in job.steps}
        for made in next_jobs(experiments, finished, running, failed, 4 - sum(job.gpus for job in live), 4):
            job = made.steps
            assert made.replicas <= min(step.most_replicas for step in job)
            assert all(need in finished for step in job for need in step.needs)
            assert len({(step.model and step.model.weights.hub, step.gpus) for step in job}) == 1
            assert len(job) == 1 or job[0].kind != "training"
            live.append(made)
            started += [step.key for step in job]
        assert sum(job.gpus for job in live) <= 4
        if not live:
            break
        for ended in live.pop(random.randrange(len(live))).steps:
            (failed if random.random() < 0.15 else finished).add(ended.key)
    assert len(started) == len(set(started))
    assert finished == {step.key for step in steps} - downstream(steps, failed)


@given(st.text(min_size=1), st.from_regex(r"[a-z][a-z0-9.-]{0,52}", fullmatch=True))
def test_a_jobs_name_is_valid_and_changes_with_the_attempt(name, release):
    first = name_job(Job(name="", steps=[step(0, name=name)]), release).name
    assert re.fullmatch(r"[a-z0-9][a-z0-9-]{0,55}[a-z0-9]", first)
    assert name_job(Job(name="", steps=[step(0, name=name)]), release).name == first
    assert name_job(Job(name="", steps=[step(0, name=name)]), release, {first}.__contains__).name != first


def test_gpus_default_to_what_holds_the_model():
    assert [EIGHT_GPUS.for_generation(size * GIB, None) for size in (1, 61, 140)] == [1, 2, 4]
    assert [EIGHT_GPUS.for_training(size * GIB, 128, None) for size in (1, 16, 28)] == [4, 4, 8]
    assert Capacity(gpus=3, per_node=8, memory_gib=80).for_training(GIB, 128, None) == 2
    assert NO_GPU.for_training(GIB, 128, 4) == 1
    with pytest.raises(UserError, match="needs 16 GPUs of 80 GiB, and a Job here can have 8"):
        EIGHT_GPUS.check([step(0, model="a", gpus=16)])
