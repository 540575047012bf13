"""From one step's end to the start of the next one's worker, on the cluster that the tests use."""

import json
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from ruamel.yaml import YAML

import cluster
from benchmarks.figure import Figure, faster
from models import save_toy_model
from support import mbt_run, write_toy_spec

_LINKS = 6
_NAME = "Hand-off between Jobs"
# A worker opens its log once it has imported itself, so the baseline's containers import it too.
_STAMP = "import mbt_stages.worker, time; print(time.time())"
_READ_STORE = """
import json, pathlib, subprocess
from mbt_stages.store import Store
store, gaps = Store(pathlib.Path("/store")), []
for job in store.jobs():
    if ends := [store.manifest(need).finished for step in job.steps for need in step.needs]:
        gaps.append(float(subprocess.check_output(["stat", "-c", "%.9W", store.log(job.name)])) - max(ends))
print(json.dumps(gaps))
"""


def _kubectl_chain(space: Any, spec: Path) -> list[float]:
    """The same pod, as `kubectl create` and `kubectl wait` would run it. Its work takes no time."""
    job = next(YAML(typ="safe").load_all(mbt_run("render", spec).stdout))
    container = job["spec"]["template"]["spec"]["containers"][0]
    container |= {"image": os.environ["MBT_TEST_IMAGE"], "command": ["python", "-c", _STAMP]}
    job["spec"]["template"]["metadata"] = {}
    names = [f"link-{number}" for number in range(_LINKS + 1)]
    for name in names:
        space.call("kubectl", "create", "-f", "-", input=json.dumps(job | {"metadata": {"name": name}}))
        space.call("kubectl", "wait", "--for=condition=complete", "--timeout=2m", f"job/{name}")
    stamps = [float(space.call("kubectl", "logs", f"job/{name}").stdout) for name in names]
    return [later - earlier for earlier, later in pairwise(stamps)]


def hand_off(folder: Path, large: bool) -> Iterator[Figure]:
    if not cluster.is_configured():
        yield Figure(_NAME, None, 2, "needs the test cluster of docs/testing.md")
        return
    spec = write_toy_spec(folder, save_toy_model(folder / "toy"))
    for budget, case in ((8, "GPUs to spare"), (1, "one GPU"))[: 1 + large]:
        with cluster.restricted_namespace() as space:
            space.install({"site": {"pools": [{"budget": budget}]}})
            theirs = _kubectl_chain(space, spec)
            settings = ["--set", "methods=[mbt-s]", "--set", "grpo.gpus=1", "--set", "sft.gpus=1"]
            applied = space.mbt_run("apply", spec, "--runtime", "kubernetes", *settings)
            assert applied.returncode == 0, applied.stderr
            command = ["kubectl", "-n", space.name, "exec", "deploy/mbt-controller", "--", "python", "-c", _READ_STORE]
            ours = json.loads(space.call(*command).stdout)
        yield faster(f"{_NAME}, {case}", fmean(theirs), fmean(ours), 2, f"; ours {min(ours):.1f} to {max(ours):.1f} s")
