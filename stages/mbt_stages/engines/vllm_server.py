"""Starts and stops `vllm serve` on loopback."""

import json
import os
import re
import resource
import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openai

from mbt_stages.chat import Chat
from mbt_stages.engines.vllm import VllmEngine, is_healthy
from mbt_stages.engines.vllm_loops import LOOK_EVERY
from mbt_stages.hardware import visible_gpus
from mbt_stages.model import Model


def _command(folder: Path, model: Model, port: int, gpus: int) -> list[str]:
    options = {
        "host": "127.0.0.1",
        "port": port,
        "dtype": model.dtype,
        "quantization": model.quantization,
        "max_model_len": model.context,
        "tensor_parallel_size": max(gpus, 1),
        "generation_config": "vllm",  # or a model's own penalties would apply, on this engine alone
        "structured_outputs_config": json.dumps({"backend": "xgrammar", "disable_any_whitespace": True}),
        "stream_interval": LOOK_EVERY,
        "disable_uvicorn_access_log": True,
        **model.engine_options.model_dump(),
    }
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value
    ]
    return ["vllm", "serve", str(folder), *flags]


class _Server:
    """The process. Its output is passed on, and its last error kept."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self.last_error = ""
        self.process = subprocess.Popen(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._echo = threading.Thread(target=self._pass_on, daemon=True)
        self._echo.start()

    def _pass_on(self) -> None:
        for line in self.process.stdout or ():
            print(line, end="", flush=True)
            if (error := re.search(r"\w*Error: .+", line)) and "root cause above" not in line:
                self.last_error = error[0]

    def await_health(self, client: openai.OpenAI) -> None:
        while self.process.poll() is None:
            if is_healthy(client):
                return
            time.sleep(0.25)
        self._echo.join(2)
        raise RuntimeError(f"vLLM exited with status {self.process.returncode} while starting. {self.last_error}")

    def await_end(self) -> None:
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()


def _shares(replicas: int) -> list[list[str]]:
    """The GPUs of each replica."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = (named.split(",") if named else list(map(str, range(visible_gpus()))))[: visible_gpus()]
    each = len(devices) // replicas
    return [devices[number * each : (number + 1) * each] for number in range(replicas)]


@contextmanager
def servers(folder: Path, model: Model, replicas: int) -> Iterator[list[openai.OpenAI]]:
    """A client for each replica. They start side by side."""
    # Each request in flight holds a socket, and the usual soft limit is 1,024 files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    key = secrets.token_hex()  # other users of the machine can reach loopback too
    with ExitStack() as probes:
        ports = [probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(replicas)]
    with ExitStack() as running:
        started = []
        for port, devices in zip(ports, _shares(replicas), strict=True):
            environment = {"VLLM_API_KEY": key, "CUDA_VISIBLE_DEVICES": ",".join(devices)}
            server = _Server(_command(folder, model, port, len(devices)), environment)
            running.callback(server.await_end)
            http = openai.DefaultHttpxClient(trust_env=False)  # never through a proxy
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, timeout=None, http_client=http)
            started.append((server, running.enter_context(client)))
        try:
            for server, client in started:
                server.await_health(client)
            yield [client for _, client in started]
        finally:
            for server, _ in started:
                server.process.terminate()


@contextmanager
def serve(folder: Path, model: Model, replicas: int) -> Iterator[VllmEngine]:
    chat = Chat(folder, model)
    with servers(folder, model, replicas) as clients:
        yield VllmEngine(clients, chat)
