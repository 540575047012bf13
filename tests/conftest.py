import os
import shutil

import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from hypothesis import settings

from cluster import merged, restricted_namespace
from faults import Faults
from mbt_stages.errors import UserError
from mbt_stages.weights import download
from models import STUDENT, save_toy_model
from support import ROOT, Bench, Script, lacking, write_toy_spec

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

_SLOWEST_FIRST = ["test_cluster", "test_whole_paper", "test_local", "test_engines"]
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # threads that outnumber the cores wait by spinning
    os.environ.setdefault("OMP_NUM_THREADS", str(max(os.cpu_count() // int(workers), 1)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests run on one worker. So do all that use the cluster, since one restarts its API server."""

    def group(item):
        return next((name for name in _SLOWEST_FIRST if item.path.stem.startswith(name)), item.path.stem)

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    items.sort(key=lambda item: [*_SLOWEST_FIRST, group(item)].index(group(item)))


@pytest.fixture(autouse=True, scope="session")
def _keep_to_ourselves():
    """No test may reach the user's own cluster or MLflow server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", os.devnull)
        patch.delenv("MBT_MLFLOW_URL", raising=False)
        yield


@pytest.fixture(scope="session")
def shared():
    """Real dataset rows, model outputs and the paper's numbers, which are not ours to distribute."""
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        lacking("data", "needs the reference data in ../shared")
    return folder


def downloaded(name):
    try:
        return download(name)
    except (OSError, UserError) as error:
        lacking("data", f"needs the model {name}: {error}")


@pytest.fixture(scope="session")
def small_model():
    return downloaded(STUDENT)


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    return save_toy_model(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def in_vllm():
    """The start of a command that runs in an environment with vLLM."""
    if wrapper := os.environ.get("MBT_TEST_VLLM"):
        threads = os.environ.get("OMP_NUM_THREADS")  # the wrapper may set its own
        return [wrapper, *(["env", f"OMP_NUM_THREADS={threads}"] if threads else [])]
    if not shutil.which("vllm"):
        lacking("vllm", "needs vLLM: install the gpu extra, or set MBT_TEST_VLLM")
    return []


@pytest.fixture
def toy_spec(tmp_path, toy_model):
    return write_toy_spec(tmp_path, toy_model)


@pytest.fixture
def scripted(toy_spec, toy_model, tmp_path, monkeypatch):
    """Makes a bench whose engine is scripted."""

    def make(reply, *changes, spec=toy_spec, **options):
        script = Script(reply)
        monkeypatch.setattr("mbt_stages.worker.Worker._start_engine", lambda *_: script)
        return Bench(tmp_path / "store", spec, f"judge={toy_model}", *changes, **options), script

    return make


@pytest.fixture
def empty():
    with restricted_namespace() as space:
        yield space


@pytest.fixture(scope="session")
def installed_lab():
    """Its nodes have one GPU each, and its offline cache is this machine's."""
    with restricted_namespace() as space:
        common = {"accessModes": ["ReadOnlyMany"], "storageClassName": space.name}
        volume = {**common, "capacity": {"storage": "1Gi"}, "hostPath": {"path": HF_HUB_CACHE}}
        claim = {**common, "resources": {"requests": {"storage": "1Gi"}}}
        for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
            space.create({"apiVersion": "v1", "kind": kind, "metadata": {"name": space.name}, "spec": spec})
        site = {"pools": [{"perNode": 1, "budget": 4}], "hub": {"cacheClaim": space.name, "offline": True}}
        space.values = merged(space.values, {"site": site})
        space.install()
        yield space
        space.call("kubectl", "delete", "pv", space.name, "--wait=false")


@pytest.fixture
def lab(installed_lab):
    yield installed_lab
    installed_lab.clear()
    Faults(installed_lab).reset()


@pytest.fixture
def faults(lab):
    return Faults(lab)
