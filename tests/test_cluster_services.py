"""A site with a hub mirror that wants a token, PostgreSQL, and then an MLflow server of its own that wants a login."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import psycopg
from mlflow import MlflowClient

import endpoint
from cluster import merged
from hub import serving
from support import eventually, free_port, lacking


@contextmanager
def running(command, is_up, **options):
    def answers():
        assert process.poll() is None
        with suppress(psycopg.OperationalError, httpx.TransportError):
            return is_up()

    with subprocess.Popen(command, **options) as process:
        try:
            eventually(answers, pause=0.5)
            yield
        finally:
            for found in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    found.kill()


@contextmanager
def postgres(address, password):
    if not shutil.which("initdb"):
        lacking("cluster", "needs PostgreSQL's initdb and postgres on the path")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        Path(folder, "password").write_text(password)
        options, port = {"cwd": folder, "user": "nobody" if os.getuid() == 0 else None}, free_port()
        subprocess.run(["initdb", "-N", "-D", "data", "-U", "mbt", "--pwfile=password"], check=True, **options)
        Path(folder, "data/pg_hba.conf").write_text("host all all all scram-sha-256")
        uri = f"postgresql://mbt:{password}@{address}:{port}/postgres"
        command = ["postgres", "-F", "-D", "data", "-h", address, "-p", str(port), "-k", folder]
        with running(command, lambda: not psycopg.connect(uri).close(), **options):
            yield uri


@contextmanager
def own_mlflow(address, password, folder):
    url = f"http://{address}:{(port := free_port())}"
    command = [sys.executable, "-m", "mlflow", "server", "--app-name=basic-auth", "--workers=1"]
    env = {"MLFLOW_AUTH_ADMIN_PASSWORD": password, "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex()}
    env |= {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command += [f"--host={address}", f"--port={port}"]
    with running(command, lambda: httpx.get(f"{url}/health", trust_env=False).is_success, cwd=folder, env=env):
        yield url


def tables_of(uri):
    with psycopg.connect(uri) as database:
        return str([database.execute(f"select * from {name}").fetchall() for name in ("runs", "params", "tags")])


def logs_and_manifests(space):
    pods = space.get("pods")["items"]
    logs = [
        space.call("kubectl", "logs", pod["metadata"]["name"]).stdout
        for pod in pods
        if pod["status"]["phase"] == "Running"
    ]
    return json.dumps([pods, logs, space.get("jobs,configmaps")])


def test_models_download_once_without_a_gpu_runs_reach_each_mlflow_and_no_secret_leaks(
    empty, toy_spec, toy_model, tmp_path, monkeypatch
):
    token, database_password, login, key = (secrets.token_hex(8) for _ in range(4))
    model = {"c" * 40: {path.name: path.read_bytes() for path in toy_model.iterdir()}}
    address, shown = empty.node_address, ""
    with (
        serving({"lab/toy": model}, address, token) as hub,
        postgres(address, database_password) as uri,
        endpoint.serving(address=address) as hosted,
    ):
        for name, *values in [  # as if from files, with their line breaks
            ("hub", f"token={token}\n"),
            ("hosted", f"token={key}\n"),
            ("database", f"uri={uri}\n"),
            ("login", "MLFLOW_TRACKING_USERNAME=admin", f"MLFLOW_TRACKING_PASSWORD={login}\n"),
        ]:
            empty.call("kubectl", "create", "secret", "generic", name, *(f"--from-literal={value}" for value in values))
        offer = {"env": "LAB_KEY", "secret": "hosted", "endpoint": hosted.url}
        site = {"hub": {"endpoint": hub.url, "tokenSecret": "hub"}, "apiKeys": [offer]}
        empty.values = merged(empty.values, {"site": site})
        empty.install({"mlflow": {"postgresSecret": "database"}})

        settings = ["--runtime", "kubernetes", "--set", "students.toy.model=lab/toy", "--set"]
        settings += [f"methods=[base, {{model: {{model: big, endpoint: '{hosted.url}', api_key_env: LAB_KEY}}}}]"]
        tokens_by_gpus = set()
        with empty.background("apply", toy_spec, *settings) as apply:
            while apply.poll() is None:
                for job in (jobs := empty.jobs()):
                    [container] = job["spec"]["template"]["spec"]["containers"]
                    tokens_by_gpus.add(
                        (
                            "nvidia.com/gpu" in container["resources"]["limits"],
                            *(name in str(container) for name in ("HF_TOKEN", "LAB_KEY")),
                        )
                    )
                shown += json.dumps(jobs)
                with suppress(subprocess.TimeoutExpired):
                    apply.wait(1)
            shown += apply.stdout.read() + apply.stderr.read()
        assert apply.returncode == 0, shown[-2000:]
        assert tokens_by_gpus == {(0, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 0)}
        assert [sent for _, sent, _ in hosted.asked] == [f"Bearer {key}"] * (1 + 12)
        assert hub.downloads == Counter(model["c" * 40].keys())
        assert "toy base" in tables_of(uri)
        shown += tables_of(uri) + logs_and_manifests(empty)

        with own_mlflow(address, login, tmp_path) as url:
            empty.install({"mlflow": {"external": {"url": url, "credentialsSecret": "login", "uploadArtifacts": True}}})
            empty.until("toy", lambda status: status.in_mlflow)
            assert url in empty.mbt_run("ui", "--port", free_port()).stderr
            assert (
                httpx.get(f"{url}/api/2.0/mlflow/experiments/get?experiment_id=1", trust_env=False).status_code == 401
            )
            monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
            monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", login)
            client = MlflowClient(url)
            [cell] = client.search_runs([client.get_experiment_by_name("toy").experiment_id], "params.method = 'base'")
            assert "test/em" in cell.data.metrics
            uploaded = client.list_artifacts(cell.data.tags["step.toy/base/test/answer"])
            assert {item.path for item in uploaded} == {"manifest.json", "samples.md"}
            shown += str(cell) + logs_and_manifests(empty)

    stored = b"".join(path.read_bytes() for path in empty.store.root.rglob("*") if path.is_file())
    assert [
        secret for secret in (token, database_password, login, key) if secret.encode() in stored + shown.encode()
    ] == []
