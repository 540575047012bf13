"""A namespace of its own on the cluster that MBT_TEST_KUBECONFIG names. A user's current context is never used.

MBT_TEST_IMAGE is an image with mbt-runner[local], in which this machine's Hugging Face cache is at the same path.
"""

import json
import os
import subprocess
import uuid
from contextlib import contextmanager

from huggingface_hub.constants import HF_HUB_CACHE

from support import MBT_RUN, ROOT, lacking, mbt_run


def is_configured():
    return bool(os.environ.get("MBT_TEST_KUBECONFIG") and os.environ.get("MBT_TEST_IMAGE"))


class Namespace:
    def __init__(self):
        self.name = f"mbt-test-{uuid.uuid4().hex[:8]}"
        self.env = {**os.environ, "KUBECONFIG": os.environ["MBT_TEST_KUBECONFIG"]}

    def call(self, *command, **options):
        result = subprocess.run(
            [*command, "-n", self.name], env=self.env, capture_output=True, text=True, check=False, **options
        )
        assert result.returncode == 0, result.stderr
        return result

    def mbt_run(self, *arguments):
        return mbt_run(*arguments, "-n", self.name, env=self.env)

    @contextmanager
    def background(self, *arguments):
        with subprocess.Popen([MBT_RUN, *map(str, arguments), "-n", self.name], env=self.env) as process:
            try:
                yield process
            finally:
                process.kill()

    def install(self, *settings):
        image = os.environ["MBT_TEST_IMAGE"]
        values = [f"site.image={image}", f"controller.image={image}", "site.gpu.budget=4"]
        values += [f"site.env.HF_HUB_CACHE={HF_HUB_CACHE}", "site.env.HF_HUB_OFFLINE=1", "site.env.OMP_NUM_THREADS=1"]
        chart = ["mbt", ROOT / "charts/mbt", "--set", ",".join([*values, *settings])]
        self.call("helm", "upgrade", "--install", *chart, "--wait", "--timeout", "4m")

    def status(self, name):
        return next(
            iter(json.loads(self.mbt_run("status", name, "--json").stdout or "[]")), {"state": None, "steps": []}
        )

    def jobs(self):
        return json.loads(self.call("kubectl", "get", "jobs", "-o", "json").stdout)["items"]


@contextmanager
def restricted_namespace():
    if not is_configured():
        lacking("cluster", "needs a test cluster: set MBT_TEST_KUBECONFIG and MBT_TEST_IMAGE")
    space = Namespace()
    space.call("kubectl", "create", "namespace", space.name)
    try:
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        space.call("kubectl", "label", "namespace", space.name, *levels)
        yield space
    finally:
        space.call("kubectl", "delete", "namespace", space.name, "--wait=false")
