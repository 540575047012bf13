"""The engine for GPUs: `vllm serve` on loopback, where one bad request cannot fail a batch."""

import json
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import openai

from mbt_stages.answers import opens_reasoning, split_reasoning
from mbt_stages.engines.interface import PROMPT_TOO_LONG, Completion, Request, Sampling
from mbt_stages.hardware import visible_gpus
from mbt_stages.model import Model

_NAME = "model"
_IN_FLIGHT = 512


def _command(folder: Path, model: Model, port: int) -> list[str]:
    options = {
        "host": "127.0.0.1",
        "port": port,
        "served_model_name": _NAME,
        "dtype": model.dtype,
        "quantization": model.quantization,
        "max_model_len": model.context,
        "tensor_parallel_size": max(visible_gpus(), 1),
        "generation_config": "vllm",  # or a model's own penalties would apply, on this engine alone
        "structured_outputs_config": json.dumps({"backend": "xgrammar", "disable_any_whitespace": True}),
        "disable_uvicorn_access_log": True,
        **model.engine_options.model_dump(),
    }
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value
    ]
    return ["vllm", "serve", str(folder), *flags]


@contextmanager
def serve(folder: Path, model: Model) -> Iterator["VllmEngine"]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    key = secrets.token_hex()  # other users of the machine can reach loopback too
    server = subprocess.Popen(
        _command(folder, model, port), env={**os.environ, "VLLM_API_KEY": key}, stdin=subprocess.DEVNULL
    )
    try:
        http = openai.DefaultHttpxClient(trust_env=False)  # never through a proxy
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=key, timeout=None, http_client=http
        ) as client:
            yield VllmEngine(client, _await_context(client, server))
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()


def _await_context(client: openai.OpenAI, server: "subprocess.Popen[bytes]") -> int:
    while server.poll() is None:
        try:
            return int(client.with_options(max_retries=0).models.list().data[0].model_dump()["max_model_len"])
        except openai.APIConnectionError:
            time.sleep(0.25)
    raise RuntimeError(f"vLLM exited with status {server.returncode} while starting")


class VllmEngine:
    def __init__(self, client: openai.OpenAI, context: int) -> None:
        self._client = client
        self._context = context

    def complete(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        rest = iter(requests)
        pool = ThreadPoolExecutor(_IN_FLIGHT)
        flying: set[Future[Completion]] = set()
        try:
            while flying := flying | {
                pool.submit(self._ask, r, sampling) for r in islice(rest, _IN_FLIGHT - len(flying))
            }:
                landed, flying = wait(flying, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in landed)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, request: Request, sampling: Sampling) -> Completion:
        """A lost connection is raised: it means that the server has died, not that the row is bad."""
        try:
            if sampling.max_tokens < self._context:
                try:
                    return self._send(request, sampling, sampling.max_tokens)
                except openai.BadRequestError as error:
                    if not _is_too_long(error):
                        raise
            # The cap is past the end of the context. With none, the server allows what the context leaves.
            return self._send(request, sampling, None)
        except openai.APIStatusError as error:
            if _is_too_long(error):
                return Completion(request.id, error=PROMPT_TOO_LONG)
            print(f"vLLM refused row {request.id}: {error.message}", flush=True)
            return Completion(request.id, error=f"server error {error.status_code}")

    def _send(self, request: Request, sampling: Sampling, max_tokens: int | None) -> Completion:
        schema = sampling.json_schema
        body: dict[str, Any] = {
            "model": _NAME,
            "messages": request.messages,
            "seed": request.seed,
            "max_completion_tokens": max_tokens,
            "response_format": schema and {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
            "return_prompt_text": True,
            **sampling.model_dump(include={"temperature", "top_p", "top_k", "reasoning_effort"}),
        }
        reply: Any = self._client.post("/chat/completions", body=body, cast_to=object)
        choice, usage = reply["choices"][0], reply["usage"]
        reasoning, final = choice["message"].get("reasoning"), choice["message"].get("content") or ""
        if reasoning is None:  # vLLM separates gpt-oss's channels itself; <think> tags come through as text
            opened = opens_reasoning(reply.get("prompt_text") or "") and not schema
            reasoning, final = split_reasoning(final, opened)
        cut_off = choice["finish_reason"] == "length"
        return Completion(
            request.id, reasoning.strip(), final.strip(), cut_off, usage["prompt_tokens"], usage["completion_tokens"]
        )


def _is_too_long(error: openai.APIStatusError) -> bool:
    phrases = ("context length", "max_model_len", "maximum model length")
    return error.status_code == 400 and any(phrase in error.message for phrase in phrases)
