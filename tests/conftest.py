import os
import shutil

import pytest
from hypothesis import settings

from mbt_stages.weights import download
from models import STUDENT, save_toy_model
from support import ROOT, Bench, Script, lacking, write_toy_spec

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")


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
    except OSError as error:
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
        return [wrapper]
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
