"""A namespace of its own on the cluster that MBT_TEST_KUBECONFIG names. A user's current context is never used.

docs/testing.md says what that cluster must be like.
"""

import json
import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from functools import cached_property
from http.client import HTTPException
from pathlib import Path

import pytest

from mbt_k8s.connection import Cluster
from mbt_k8s.errors import ClusterError
from mbt_k8s.forward import Forward
from mbt_runner.api import PORT, remote_lab
from mbt_stages.store import Store
from support import PLAIN_MBT_RUN, ROOT, compiled_for, eventually, lacking, mbt_run

CONTROLLER, JOBS = (f"app.kubernetes.io/component={name}" for name in ("controller", "job"))
NO_MLFLOW = {"mlflow": {"external": {"url": "http://127.0.0.1:9"}}}
"""Saves its start. The address is each pod's own, and nothing listens there."""
DIAGNOSIS_SECONDS = 30


def is_configured():
    return bool(os.environ.get("MBT_TEST_KUBECONFIG") and os.environ.get("MBT_TEST_IMAGE"))


def control(*arguments):
    """Runs the script that stops and starts the cluster's daemons."""
    if not (script := os.environ.get("MBT_TEST_CLUSTER")):
        lacking("cluster", "needs MBT_TEST_CLUSTER, a script that stops and starts the API server")
    subprocess.run(["bash", script, *arguments], check=True)


def merged(old, new):
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    return new


class Namespace:
    """`call` acts as the admin. All that is mbt-runner's acts as a user who has only the chart's Role."""

    def __init__(self, folder):
        self.name, self._folder, image = f"mbt-test-{uuid.uuid4().hex[:8]}", folder, os.environ["MBT_TEST_IMAGE"]
        self.env = {**os.environ, "KUBECONFIG": os.environ["MBT_TEST_KUBECONFIG"]}
        self.values = {
            "controller": {"image": os.environ.get("MBT_TEST_CONTROLLER_IMAGE", image)},
            "site": {"image": image, "env": {"OMP_NUM_THREADS": 1, "PYTHONPATH": "/store/.test"}},
            "users": [{"kind": "ServiceAccount", "name": name, "namespace": self.name} for name in ("ada", "bob")],
        }

    def call(self, *command, **options):
        run = subprocess.run([*command, "-n", self.name], env=self.env, capture_output=True, text=True, **options)
        assert run.returncode == 0, run.stdout + run.stderr
        return run

    def get(self, *what):
        return json.loads(self.call("kubectl", "get", *what, "-o", "json").stdout)

    def create(self, thing):
        return self.call("kubectl", "create", "-f", "-", input=json.dumps(thing))

    def install(self, values=None, wait=True):
        """`values` last for this release only. The namespace's own are in `self.values`."""
        text = json.dumps(merged(self.values, values or {}))
        helm = ["helm", "upgrade", "--install", "mbt", ROOT / "charts/mbt", "-f", "-", "--timeout=4m"]
        self.call(*helm, *["--wait"] * wait, input=text)

    def env_of(self, user):
        if not (path := self._folder / user).exists():
            self.call("kubectl", "create", "serviceaccount", user)
            config = json.loads(self.call("kubectl", "config", "view", "--raw", "--minify", "-o", "json").stdout)
            config["users"][0]["user"] = {"token": self.call("kubectl", "create", "token", user).stdout.strip()}
            config["contexts"][0]["context"]["namespace"] = self.name
            path.write_text(json.dumps(config))
        return {**os.environ, "KUBECONFIG": str(path)}

    def mbt_run(self, *arguments, user="ada"):
        return mbt_run(*arguments, "-n", self.name, program=PLAIN_MBT_RUN, env=self.env_of(user) if user else self.env)

    @contextmanager
    def background(self, *arguments, user="ada"):
        command, pipe = [PLAIN_MBT_RUN, *map(str, arguments), "-n", self.name], subprocess.PIPE
        with subprocess.Popen(command, env=self.env_of(user), stdout=pipe, stderr=pipe, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    @cached_property
    def api(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KUBECONFIG", self.env_of("ada")["KUBECONFIG"])
            return remote_lab(Forward(Cluster.from_kubeconfig(None, None), "controller", PORT).http)

    def submit(self, spec, *settings):
        """As `apply --detach` does, without the Job that checks prompts."""
        experiment = compiled_for(self.api, spec, *settings)
        self.api.apply(experiment, "tester", False)
        return experiment

    def until(self, name, check, seconds=240):
        """Waits for something to be true of an experiment's status. The controller may be away meanwhile."""
        seen = []

        def look():
            with suppress(ClusterError, OSError, HTTPException):
                seen[:] = [self.api.status(name)]
                return check(seen[0]) and seen[0]

        try:
            return eventually(look, seconds, pause=0.5)
        except AssertionError as error:
            rows = [(step.name, step.state, step.detail) for status in seen for step in status.steps]
            raise AssertionError(f"{error}: {[status.fault for status in seen]} {rows}") from None

    def finish(self, name, key=None):
        """Of one step, or of all."""
        status = self.until(
            name, lambda s: s.state == "failed" or (key in self.store.finished() if key else s.state == "finished")
        )
        assert status.state != "failed", [step.detail for step in status.steps if step.state == "failed"]
        return status

    def says(self, name, *phrases):
        """The time counts from now."""

        def has(status):
            return any(all(p in text for p in phrases) for text in (status.fault, *(s.detail for s in status.steps)))

        return self.until(name, has, DIAGNOSIS_SECONDS)

    def clear(self):
        for name in self.api.names():
            self.api.delete(name, "tester", True)
        eventually(lambda: not self.jobs(), pause=0.5)

    def jobs(self):
        return self.get("jobs")["items"]

    def pods(self, selector=JOBS):
        return [pod for pod in self.get("pods", "-l", selector)["items"] if "deletionTimestamp" not in pod["metadata"]]

    def volume(self, claim):
        name = eventually(lambda: self.get("pvc", claim)["spec"].get("volumeName"), pause=0.5)
        return Path(self.get("pv", name)["spec"]["hostPath"]["path"])

    @cached_property
    def store(self):
        store = Store(self.volume("mbt-store"))
        add_gates(store.root)
        return store

    @cached_property
    def node_address(self):
        """Pods reach a server of the test's own here."""
        return self.get("nodes")["items"][0]["status"]["addresses"][0]["address"]


def add_gates(root):
    folder = shutil.copytree(ROOT / "tests/in_pods", root / ".test")
    for name in ("gates", "held"):
        (folder / name).mkdir()
        (folder / name).chmod(0o777)


@contextmanager
def restricted_namespace():
    if not is_configured():
        lacking("cluster", "needs a test cluster: set MBT_TEST_KUBECONFIG and MBT_TEST_IMAGE")
    with tempfile.TemporaryDirectory() as folder:
        space = Namespace(Path(folder))
        space.call("kubectl", "create", "namespace", space.name)
        try:
            levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
            space.call("kubectl", "label", "namespace", space.name, *levels)
            yield space
        finally:
            space.call("kubectl", "delete", "namespace", space.name, "--wait=false")
