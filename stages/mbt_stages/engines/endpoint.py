"""The engine for a model that someone else serves, through OpenAI's chat API."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any

from mbt_stages.answers import split_reasoning, with_think_tags
from mbt_stages.engines import endpoint_client
from mbt_stages.engines.endpoint_client import Client, RefusedError
from mbt_stages.engines.in_flight import response_format, says_too_long, side_by_side
from mbt_stages.engines.interface import PROMPT_TOO_LONG, Completion, Request, Sampling
from mbt_stages.errors import UserError
from mbt_stages.model import Endpoint
from mbt_stages.rubrics import Form

_TRIES = 5
_FENCED = re.compile(r"\A```(?:json)?\s*(.*?)\s*```\Z", re.DOTALL)
_HARMLESS = Request("probe", [{"role": "user", "content": 'Reply with this JSON: {"ok": true}'}], 0)


class EndpointEngine:
    def __init__(self, endpoint: Endpoint, patience: float | None = None) -> None:
        self._endpoint, self._client = endpoint, Client(endpoint, patience or endpoint_client.PATIENCE_SECONDS)
        self._cap_name = "max_tokens"

    def close(self) -> None:
        self._client.close()

    def complete(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        return side_by_side(partial(self._ask, sampling=sampling), requests, self._endpoint.concurrency)

    def probe(self, sampling: Sampling, constrained: bool) -> None:
        """Returns once the endpoint answers a harmless request with these settings."""
        request = replace(_HARMLESS, json_schema=Form({"ok": (True, False)}).schema if constrained else None)
        try:
            self._send(request, sampling, tries=None)
        except RefusedError as error:
            cure = "Mend its `max_tokens` or `reasoning_effort`, or drop a field with `request: {FIELD: null}`."
            cure = "Check its `api_key_env`." if error.status == HTTPStatus.FORBIDDEN else cure
            raise UserError(f"{self._client.name} says: {error} {cure}") from error

    def _ask(self, request: Request, sampling: Sampling) -> Completion:
        """A row is to blame only if it fails on both sides of a probe that works."""
        for is_last in (False, True):
            try:
                return self._send(request, sampling, _TRIES)
            except RefusedError as error:
                if says_too_long(str(error)):
                    return Completion(request.id, error=PROMPT_TOO_LONG)
                self.probe(sampling, constrained=bool(request.json_schema))
                if is_last or HTTPStatus.BAD_REQUEST <= error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                    print(f"{self._client.name} refused row {request.id}: {error}", flush=True)
                    return Completion(request.id, error=f"server error {error.status}")
        raise AssertionError

    def _send(self, request: Request, sampling: Sampling, tries: int | None) -> Completion:
        cap = {self._cap_name: sampling.max_tokens}
        body = {
            "model": self._endpoint.model,
            "messages": request.messages,
            "seed": request.seed % 2**31,  # some servers take no more
            "top_k": sampling.top_k or None,  # OpenAI refuses it
            "response_format": response_format(request.json_schema),
            **sampling.model_dump(include={"temperature", "top_p", "reasoning_effort"}),
        }
        while True:
            fields = {name: value for name, value in (body | cap | self._endpoint.request).items() if value is not None}
            try:
                return self._read(request, self._client.post(fields, tries))
            except RefusedError as error:
                if cap and says_too_long(str(error)):
                    cap = {}  # it is past the end of the context. With none, the server allows what that leaves.
                elif "max_tokens" in cap and "max_completion_tokens" in str(error):
                    self._cap_name = "max_completion_tokens"  # OpenAI's reasoning models take only this
                    cap = {self._cap_name: sampling.max_tokens}
                else:
                    raise

    def _read(self, request: Request, reply: dict[str, Any]) -> Completion:
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        message, finish = choice["message"], choice.get("finish_reason")
        counts = [usage.get(name) for name in ("prompt_tokens", "completion_tokens")]
        if not all(isinstance(count, int) for count in counts):
            raise UserError(f"{self._client.name} reports no token counts in `usage`. Choose a server that does.")
        prompt_tokens, tokens = usage["prompt_tokens"], usage["completion_tokens"]
        if finish == "content_filter" or message.get("refusal"):
            return Completion(request.id, prompt_tokens=prompt_tokens, tokens=tokens, error="refused by the server")
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        reasoning, final = message.get("reasoning") or message.get("reasoning_content"), content.strip()
        if not reasoning:
            reasoning, final = split_reasoning(with_think_tags(content))
        if request.json_schema:  # from a server that does not constrain its output
            final = _FENCED.sub(r"\1", final)
        return Completion(request.id, reasoning.strip(), final, finish == "length", prompt_tokens, tokens)
