"""The ui command: MLflow on a local port."""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mbt_k8s.errors import ClusterError, NotInstalledError
from mbt_runner import local_run
from mbt_runner.cli.console import say
from mbt_runner.cli.options import Options
from mbt_stages.errors import UserError

MLFLOW_PORT = 5000


def ui(
    options: Options,
    spec: Annotated[Path | None, Argument(metavar="[SPEC]", help="A spec, to take the runtime from.")] = None,
    port: Annotated[int, Option(min=1, max=65535)] = MLFLOW_PORT,
) -> None:
    """Serve MLflow on this machine, to compare runs."""
    loaded = options.load([spec]) if spec else []
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UserError(f"Port {port} cannot be used: {error.strerror}. Choose another with --port.") from error
    address = f"MLflow is at http://127.0.0.1:{port} until Ctrl-C."
    if not options.is_local(loaded):
        from mbt_k8s.forward import Forward

        forward = Forward(options.cluster, "mlflow", MLFLOW_PORT)
        try:
            forward.find_pod()
        except NotInstalledError:
            site = options.lab(loaded).site()
            if not (site and site.external_mlflow.url):
                raise ClusterError("MLflow has no pod. See `kubectl describe deployments`.") from None
            say(f"This lab has an MLflow server of its own: {site.external_mlflow.url}")
            return
        say(address)
        forward.serve(listener)
        return
    listener.close()
    store = options.local_store()
    if not store.finished():
        raise UserError(f"{store.root} has no results yet. Run `mbt-run apply` first, or name a store with --store.")
    local_run.require("mlflow")
    from mbt_stages.tracking.receipts import artifact_root
    from mbt_stages.tracking.runs import local_database

    server = ["server", "--host=127.0.0.1", f"--port={port}", "--workers=1", "--no-serve-artifacts"]
    server += [
        f"--backend-store-uri={local_database(store)}",
        f"--default-artifact-root={artifact_root(store).as_uri()}",
    ]
    say(address)
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, [sys.executable, "-Pm", "mlflow", *server], environment)
