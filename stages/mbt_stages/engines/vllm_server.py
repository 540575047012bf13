"""Starts and stops `vllm serve` on loopback."""

import json
import os
import re
import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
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
        **model.trust,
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

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()


@contextmanager
def serve(folder: Path, model: Model) -> Iterator[VllmEngine]:
    """On all the GPUs that this process sees."""
    chat = Chat(folder, model)
    key = secrets.token_hex()  # other users of the machine can reach loopback too
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = _Server(_command(folder, model, port, visible_gpus()), {"VLLM_API_KEY": key})
    http = openai.DefaultHttpxClient(trust_env=False)  # never through a proxy
    try:
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=key, timeout=None, http_client=http
        ) as client:
            server.await_health(client)
            yield VllmEngine(client, chat)
    finally:
        server.stop()
