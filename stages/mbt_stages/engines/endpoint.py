"""The engine for a model that someone else serves, through OpenAI's chat API."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from http import HTTPStatus

from mbt_stages.answers import split_reasoning, with_think_tags
from mbt_stages.engines import endpoint_client
from mbt_stages.engines.endpoint_client import Client, RefusedError
from mbt_stages.engines.in_flight import response_format, says_too_long, side_by_side
from mbt_stages.engines.interface import PROMPT_TOO_LONG, UNREADABLE, Completion, Request, Sampling
from mbt_stages.engines.replies import Reply
from mbt_stages.errors import UserError
from mbt_stages.model import Endpoint
from mbt_stages.rubrics import Form

_TRIES = 3
_OBJECT = re.compile(r"\{[^{}]*\}")
_CUT_OFF = ("length", "max_tokens", "model_length")
_NO_USAGE = "(its reply has no token counts in `usage`)"
_MEND_FIELDS = "Mend its `max_tokens` or `reasoning_effort`, or drop a field with `request: {FIELD: null}`."
_CURES: dict[int, str] = {
    HTTPStatus.OK: "Try `request: {stream: null}`, or another server.",
    HTTPStatus.FORBIDDEN: "Check its `api_key_env`.",
}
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
            reply = self._fitting(request, sampling, tries=None)
        except RefusedError as error:
            cure = _CURES.get(error.status, _MEND_FIELDS)
            raise UserError(f"{self._client.name} says: {error} {cure}") from error
        if reply.error == UNREADABLE:
            raise UserError(f"{self._client.name} does not reply in JSON, but {reply.final[:100]!r}. Choose another.")

    def _fitting(self, request: Request, sampling: Sampling, tries: int | None) -> Completion:
        """A server need not keep to a schema, nor repeat itself. As an error, a misfit is asked for again later."""
        if not (schema := request.json_schema):
            return self._send(request, sampling, tries)
        form, prompt, output = Form({name: tuple(own["enum"]) for name, own in schema["properties"].items()}), 0, 0
        for turn in range(_TRIES):
            reply = self._send(replace(request, seed=request.seed + turn), sampling, tries)
            prompt, output = prompt + reply.prompt_tokens, output + reply.tokens
            if reply.error or reply.cut_off or form.parse(reply.final):
                return replace(reply, prompt_tokens=prompt, tokens=output)
        print(f"{self._client.name} gave row {request.id} no verdict, but {reply.final[-200:]!r}", flush=True)
        return replace(reply, prompt_tokens=prompt, tokens=output, error=UNREADABLE)

    def _ask(self, request: Request, sampling: Sampling) -> Completion:
        """A row is to blame only if it fails on both sides of a probe that works."""
        for is_last in (False, True):
            try:
                return self._fitting(request, sampling, _TRIES)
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
            "top_p": sampling.top_p if sampling.temperature else None,
            **sampling.model_dump(include={"temperature", "reasoning_effort"}),
        }
        if self._endpoint.request.get("stream", True):  # or a gateway's idle limit would cut off the longest traces
            body |= {"stream": True, "stream_options": {"include_usage": True}}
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

    def _read(self, request: Request, reply: Reply) -> Completion:
        if not (tokens := reply.tokens):
            raise RefusedError(HTTPStatus.OK, _NO_USAGE)
        if reply.is_refusal:
            return Completion(request.id, "", "", False, *tokens, error="refused by the server")
        reasoning, final = reply.reasoning.strip(), reply.content.strip()
        if not reasoning:
            reasoning, final = split_reasoning(with_think_tags(final))
        if request.json_schema and (found := _OBJECT.search(final)):  # from a server that does not constrain it
            final = found[0]
        return Completion(request.id, reasoning, final, reply.finish in _CUT_OFF, *tokens)
