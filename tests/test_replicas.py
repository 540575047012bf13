"""Replicas share a step's rows through the store."""

import shutil
import threading
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mbt_stages.attempt import Attempt
from mbt_stages.completing import complete
from mbt_stages.engines.interface import Completion, Request, Sampling
from mbt_stages.store import Store
from mbt_stages.team import LeftToPeer, Team
from support import Script, trivial_experiment


class Evicted(Exception):
    pass


@settings(max_examples=40)
@given(
    st.integers(0, 60), st.lists(st.lists(st.lists(st.integers(0, 9), max_size=2), min_size=1, max_size=4), max_size=2)
)
def test_every_row_is_done_once_however_pods_die_and_jobs_change_width(tmp_path_factory, rows, jobs):
    """A pod is given as how many rows each of its lives does before it is evicted. In the last Job, it then lives."""
    store, [step] = Store(tmp_path_factory.mktemp("store")), trivial_experiment("x", 1).steps.values()
    requests, answered, results = [Request(str(row), [], 0) for row in range(rows)], Counter(), []

    def pod(job, team, lives):
        for life, left in enumerate(lives):
            countdown = iter(range(left))

            def reply(request, _, countdown=countdown):
                if next(countdown, None) is None:
                    raise Evicted
                answered[request.id] += 1
                return {"final": request.id}

            folder = store.attempts(step.key) / f"{job}-{team.pod}-{life}"
            folder.mkdir(parents=True)
            attempt = Attempt(store, str(job), step, folder, lambda reply=reply: Script(reply), team)
            try:
                return results.append(complete(attempt, requests, {r.id for r in requests}, Sampling()))
            except LeftToPeer:
                return None
            except Evicted:
                continue
        return None

    for job, pods in enumerate([*jobs, [[3, rows], [rows], [0, 1, rows]]]):
        teams = [Team(index, len(pods), store.attempts(step.key) / str(job)) for index in range(len(pods))]
        threads = [
            threading.Thread(target=pod, args=(job, team, lives)) for team, lives in zip(teams, pods, strict=True)
        ]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
    assert answered == Counter(request.id for request in requests)
    assert results
    assert all(
        {name: found.final for name, found in done.items()} == {r.id: r.id for r in requests} for done in results
    )


def test_replicas_that_know_different_replies_still_split_the_rest(tmp_path):
    store, [step] = Store(tmp_path), trivial_experiment("x", 1).steps.values()
    requests, scripts = [Request(str(row), [], 0) for row in range(200)], []

    def run(pod, known, reply):
        scripts.append(script := Script(reply))
        team = Team(pod, 2, store.attempts(step.key) / "job")
        attempt = Attempt(store, "job", step, store.attempts(step.key) / str(pod), lambda: script, team)
        return complete(attempt, requests, {request.id for request in requests}, Sampling(), known)

    def let_the_other_run(request, _):
        if request.id == "50":
            with pytest.raises(LeftToPeer):
                run(1, {"0": Completion("0"), "150": Completion("150")}, lambda *_: {})
        return {}

    assert len(run(0, {}, let_the_other_run)) == 200
    assert [len(script.asked) for script in scripts] == [8 * 7, 200 - 8 * 7 - 1]  # in chunks of 7

    store.step(step.key).mkdir(parents=True)
    shutil.rmtree(store.attempts(step.key))
    with pytest.raises(LeftToPeer):  # it comes after the step was published
        run(1, {}, lambda *_: {})
    assert scripts[-1].asked == []
