import random
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mbt_k8s.site import Pool
from mbt_runner.capacity import Capacity, holds
from mbt_runner.ready import downstream
from mbt_runner.schedule import Situation, name_job, next_jobs, simulate, worth_resizing
from mbt_stages.errors import UserError
from mbt_stages.model import Model, Weights
from mbt_stages.training.memory import GIB
from mbt_stages.work import Job, Step
from support import EIGHT_GPUS, NO_GPU, SPECS, compiled


def step(number, needs=(), model=None, kind=None, gpus=1, gathers=False, name=None, hours=0, replicas=1, gib=0):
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
        replicas=replicas,
        gpu_gib=gib,
    )


POOLS = EIGHT_GPUS.pools


def job_of(*steps, pods=1, pool="default"):
    return Job(name=steps[0].name, steps=list(steps), pods=pods, pool=pool)


def started(experiments, finished, running, failed):
    jobs = [job_of(step) for steps in experiments for step in steps if step.key in running]
    return [job.steps for job in next_jobs(Situation(experiments, POOLS, finished, failed, jobs))]


def widths(now):
    return {job.steps[0].name: job.gpus for job in next_jobs(now)}


def test_table1_starts_each_model_as_seldom_as_it_can():
    jobs = simulate([compiled(SPECS / "table1.yaml").wanted_steps()], set(), "mbt", POOLS)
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
    ("hours", "busy_hours", "expected"),
    [
        (50, None, {"long": 8}),
        (0.1, None, {"long": 2, "short": 1}),
        (50, 0.01, {}),
        (50, 0.5, {"short": 1}),  # it ends before the wait does
        (50, 10, {"long": 4}),
        (2.1, 0.5, {"long": 4}),
    ],
)
def test_a_job_is_as_wide_as_its_work_is_worth_and_waits_only_a_little_for_that(hours, busy_hours, expected):
    steps = [step(0, model="a", gpus=2, hours=hours, replicas=None, name="long"), step(1, model="b", name="short")]
    busy = [step(2, model="c", gpus=4, hours=4 * busy_hours)] if busy_hours else []
    assert widths(Situation([steps + busy], POOLS, running=[job_of(*busy)] if busy else [])) == expected


def test_experiments_share_the_budget_evenly_and_what_one_leaves_goes_to_the_others():
    long = [[step(n, model=str(n), hours=500 - n, replicas=None)] for n in range(2)]
    assert widths(Situation(long, POOLS)) == {"0": 4, "1": 4}
    assert widths(Situation([long[0], [step(1, model="b", hours=0.1)]], POOLS)) == {"0": 7, "1": 1}
    many = [step(n, model="a", kind="training", gpus=4, hours=100) for n in range(3)]
    newcomer = [step(9, model="a", kind="training", gpus=4, hours=1)]
    assert widths(Situation([many, newcomer], POOLS, running=[job_of(many[0])])) == {"9": 4}


def test_experiments_whose_jobs_each_need_all_the_gpus_take_turns():
    long, short = ([step(n, model="a", kind="training", gpus=8, hours=9 / n) for n in (at, at + 1)] for at in (1, 3))
    assert widths(Situation([long, short], POOLS, {long[0].key}, turns={long[0].key: 1})) == {"3": 8}
    turns = {long[0].key: 1, short[0].key: 2}
    assert widths(Situation([long, short], POOLS, turns.keys(), turns=turns)) == {"2": 8}


def test_nobody_waits_for_a_job_that_is_stuck():
    small, long = step(0, model="a", hours=0.5), step(1, model="b", hours=500, replicas=None)
    assert widths(Situation([[small, long]], POOLS, running=[job_of(small)])) == {}
    assert widths(Situation([[small, long]], POOLS, running=[job_of(small)], stuck={"0"})) == {"1": 7}


def test_a_long_generation_narrows_for_a_newcomer_and_widens_when_that_has_gone():
    mine, theirs = (step(n, model=str(n), hours=500, replicas=None) for n in range(2))
    wide, narrow, other = job_of(mine, pods=8), job_of(mine, pods=4), job_of(theirs, pods=4)
    assert worth_resizing(Situation([[mine], [theirs]], POOLS, running=[wide])) == [wide]
    assert widths(Situation([[mine], [theirs]], POOLS, leaving=[wide])) == {}
    assert worth_resizing(Situation([[mine], [theirs]], POOLS, running=[narrow, other])) == []
    assert worth_resizing(Situation([[mine]], POOLS, running=[narrow])) == [narrow]
    assert worth_resizing(Situation([[mine], [theirs]], POOLS, running=[wide], done={mine.key: 0.99})) == []
    assert worth_resizing(Situation([[mine, theirs]], POOLS, running=[wide])) == []


def test_a_job_takes_the_first_pool_that_holds_it_and_has_room():
    pools = [Pool(name="small", memory_gib=24, budget=1), Pool(name="large", budget=16, per_node=4)]
    steps = [step(0, model="a", gib=60), step(1, model="b"), step(2, model="c")]
    steps += [step(3, model="a", kind="training", gpus=12)]
    jobs = next_jobs(Situation([steps], pools))
    assert [(job.pool, job.pods) for job in jobs] == [("large", 1), ("small", 1), ("large", 1), ("large", 3)]


def test_one_experiments_failed_check_holds_up_no_other():
    check, shared = step(0, kind="preparation"), step(1, model="a")
    checked = [check, shared.model_copy(update={"after": [check.key]})]
    assert started([checked], set(), set(), {check.key}) == []
    assert [job[0].key for job in started([[shared], checked], set(), set(), {check.key})] == [shared.key]


def test_a_job_that_exceeds_the_budget_holds_up_no_other():
    steps = [step(0, model="a", gpus=16, hours=50), step(1, model="b")]
    assert started([steps], set(), set(), set()) == [steps[1:]]


@pytest.mark.parametrize(("changes", "pods"), [([], 4), (["teacher.replicas=3"], 3), (["teacher.replicas=9"], 4)])
def test_the_teachers_job_fills_the_budget_unless_the_spec_says_otherwise(changes, pods):
    jobs = simulate([compiled(SPECS / "table1.yaml", *changes).wanted_steps()], set(), "mbt", POOLS)
    assert {(job.pods, job.gpus) for job in jobs if job.model and "oss" in job.model.weights.name} == {(pods, 2 * pods)}


def random_steps(chance, count, first=0):
    steps = []
    for number in range(first, first + count):
        needs = {chance.randrange(first, number) for _ in range(chance.randint(0, 2)) if number > first}
        model = chance.choice([None, "a", "b", "c"])
        kind = "training" if model == "c" else None
        gpus, gathers = chance.randint(1, 4), chance.random() < 0.5 and not kind
        hours, replicas = chance.choice([0, 1, 50]), 1 if kind else chance.choice([1, 3, None])
        steps.append(step(number, needs, model, kind, gpus, gathers, None, hours, replicas, chance.choice([0, 60])))
    return steps


def run_with_failures(experiments, pools, chance, ending):
    """Jobs fail, are interrupted and are resized at random. Returns what finished and what failed."""
    finished, failed, live = set(), set(), []
    by_name = {pool.name: pool for pool in pools}
    while True:
        busy = {step.key for job in live for step in job.steps}
        for job in next_jobs(Situation(experiments, pools, finished, failed, live)):
            keys, first = {step.key for step in job.steps}, job.steps[0]
            assert keys.isdisjoint(busy) and keys.isdisjoint(finished) and keys.isdisjoint(failed)
            assert all(need in finished for step in job.steps for need in step.needs)
            assert len({(step.model and step.model.weights.hub, step.gpus) for step in job.steps}) == 1
            if first.kind == "training":
                assert (len(keys), job.gpus % job.pods, job.gpus) == (1, 0, first.gpus)
            else:
                assert all(job.pods <= (step.replicas or job.pods) for step in job.steps)
            if job.gpus:
                assert all(holds(by_name[job.pool], step) for step in job.steps)
                assert job.gpus // job.pods <= by_name[job.pool].per_node
            busy |= keys
            live.append(job)
        assert all(sum(job.gpus for job in live if job.pool == pool.name) <= pool.budget for pool in pools)
        if not live:
            return finished, failed
        for _ in range(max(int(ending * len(live)), 1)):
            for ended in live.pop(chance.randrange(len(live))).steps:
                if (luck := chance.random()) > 0.1:
                    (failed if luck > 0.97 else finished).add(ended.key)


@given(st.integers(1, 14), st.integers(0, 2**32))
def test_invariants_hold_under_random_ends_and_failures(count, seed):
    steps = random_steps(chance := random.Random(seed), count)
    pools = [Pool(name="small", memory_gib=24, per_node=2, budget=3), Pool(budget=4)]
    finished, failed = run_with_failures([steps[: chance.randint(0, count)], steps], pools, chance, ending=0)
    assert finished == {step.key for step in steps} - downstream(steps, failed)


def test_ten_thousand_steps_under_random_failures():
    chance = random.Random(0)
    experiments = [random_steps(chance, 1000, first) for first in range(0, 10_000, 1000)]
    pools = [Pool(name="small", memory_gib=24, per_node=2, budget=128), Pool(budget=256)]
    finished, failed = run_with_failures(experiments, pools, chance, ending=0.7)
    steps = [step for own in experiments for step in own]
    assert finished == {step.key for step in steps} - downstream(steps, failed)
    assert (len(finished) > 7000, len(failed) > 200) == (True, True)


@given(st.text(min_size=1), st.from_regex(r"[a-z][a-z0-9.-]{0,52}", fullmatch=True))
def test_a_jobs_name_is_valid_and_changes_with_the_attempt(name, release):
    first = name_job(Job(name="", steps=[step(0, name=name)]), release).name
    assert re.fullmatch(r"[a-z0-9][a-z0-9-]{0,55}[a-z0-9]", first)
    assert name_job(Job(name="", steps=[step(0, name=name)]), release).name == first
    assert name_job(Job(name="", steps=[step(0, name=name)]), release, {first}.__contains__).name != first


def test_gpus_default_to_what_holds_the_model():
    assert [EIGHT_GPUS.for_generation(size * GIB, None).gpus for size in (1, 61, 140)] == [1, 2, 4]
    assert [EIGHT_GPUS.for_training(size * GIB, 128, None).gpus for size in (1, 16, 28)] == [4, 4, 8]
    assert Capacity.alike(3, 80).for_training(GIB, 128, None).gpus == 2
    assert NO_GPU.for_training(GIB, 128, 4).gpus == 1
    mixed = Capacity(gpu_pools=[Pool(name="one", budget=1), Pool(memory_gib=40, per_node=4, budget=32)])
    assert [mixed.for_generation(size * GIB, None) for size in (40, 64)] == [(1, 60), (4, 24)]
    assert mixed.for_training(32 * GIB, 128, None) == (16, 28)
    with pytest.raises(UserError, match="needs 16 GPUs of 20 GiB, and can have 8 of 80 GiB"):
        EIGHT_GPUS.check([step(0, model="a", gpus=16, gib=20)])
