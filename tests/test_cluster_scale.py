"""The controller under load and under fire, with real Jobs whose steps have nothing to do."""

import random
import re
import time
from collections import Counter

from cluster import NO_MLFLOW
from faults import Faults
from support import eventually, trivial_experiment


def jobs_by_step(store):
    return Counter(step.key for job in store.jobs() if store.log(job.name).exists() for step in job.steps)


def resident_mib(space):
    status = space.call(
        "kubectl", "exec", "-n", space.name, "deploy/mbt-controller", "--", "sh", "-c", "cat /proc/1/status"
    )
    return int(re.search(r"VmRSS:\s+(\d+)", status.stdout)[1]) / 1024


def test_a_controller_killed_at_random_runs_each_step_once_and_then_200_jobs_in_flat_memory(empty):
    empty.install(NO_MLFLOW)
    faults, moments = Faults(empty), random.Random(5)
    for name in "ab":
        empty.api.apply(trivial_experiment(name, 10), "tester", False)
    for _ in range(4):
        time.sleep(moments.uniform(0, 2))
        faults.kill_controller()
        empty.until("a", lambda status: status.state != "stopped")
    for name in "ab":
        empty.finish(name)

    names = [f"load-{number}" for number in range(10)]
    for name in names:
        empty.api.apply(trivial_experiment(name, 20), "tester", False)
    eventually(lambda: len(empty.store.finished()) >= 20 + 40, 300, pause=1)
    early = resident_mib(empty)
    eventually(lambda: len(empty.store.finished()) == 20 + 200, 600, pause=1)
    assert {empty.finish(name).state for name in names} == {"finished"}
    eventually(lambda: not empty.jobs() and not empty.pods(), pause=1)
    late = resident_mib(empty)
    print(f"The controller held {early:.0f} MiB after 40 Jobs, and {late:.0f} MiB after 200.")
    assert late < early + 10
    assert (jobs_by_step(empty.store), empty.store.failures()) == (Counter(empty.store.finished()), {})
