"""Breaks things in a test's namespace, at moments that the gates of in_pods/sitecustomize.py choose."""

import json
import subprocess

from cluster import CONTROLLER
from support import eventually


class Faults:
    def __init__(self, space):
        self._space = space
        self._gates, self._held = (space.store.root / ".test" / name for name in ("gates", "held"))

    def close(self, gate, after=1):
        (self._gates / f".{gate}").write_text(str(after))
        (self._gates / f".{gate}").replace(self._gates / gate)

    def open(self, gate="*"):
        for path in self._gates.glob(gate):
            path.unlink()

    def held(self, count=1):
        """The next pods to reach a gate, by index."""
        marks = eventually(lambda: len(found := sorted(self._held.iterdir())) >= count and found, 240)
        for mark in marks:
            mark.unlink()
        hosts = {mark.stem for mark in marks}

        def running():
            pods = [
                p for p in self._space.pods() if p["spec"]["hostname"] in hosts and p["status"]["phase"] == "Running"
            ]
            return len(pods) == len(hosts) and sorted(pods, key=lambda pod: pod["spec"]["hostname"])

        return eventually(running, pause=0.5)

    def reset(self):
        self.open()
        for mark in self._held.iterdir():
            mark.unlink()

    def kill(self, pod):
        """SIGKILL, with no warning."""
        container = pod["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
        subprocess.run(["ctr", "tasks", "kill", "--signal=SIGKILL", container], check=True)

    def evict(self, pod):
        name = pod["metadata"]["name"]
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self._space.name}/pods/{name}/eviction"
        self._space.call("kubectl", "create", "--raw", path, "-f", "-", input=json.dumps(body))

    def suspend(self, job, suspended):
        self._space.call("kubectl", "patch", "job", job, "-p", json.dumps({"spec": {"suspend": suspended}}))

    def kill_controller(self):
        """Its pod is deleted too, or the kubelet would wait longer before each restart."""
        [pod] = eventually(
            lambda: [p for p in self._space.pods(CONTROLLER) if p["status"]["phase"] == "Running"], pause=0.3
        )
        self.kill(pod)
        self._space.call("kubectl", "delete", "pod", pod["metadata"]["name"], "--wait=false")


def job_of(pod):
    return pod["metadata"]["labels"]["batch.kubernetes.io/job-name"]
