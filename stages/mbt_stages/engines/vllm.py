"""The engine for GPUs: a client of `vllm serve`, where one bad request cannot fail a batch."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import openai

from mbt_stages.answers import opens_reasoning
from mbt_stages.chat import Chat
from mbt_stages.engines.in_flight import response_format, says_too_long, side_by_side
from mbt_stages.engines.interface import PROMPT_TOO_LONG, Completion, Request, Sampling
from mbt_stages.engines.loops import can_be_certain
from mbt_stages.engines.vllm_loops import Output

_IN_FLIGHT = 512


def is_healthy(client: openai.OpenAI) -> bool:
    try:
        client.with_options(max_retries=0).get(str(client.base_url.join("/health")), cast_to=bytes)
    except openai.APIError:
        return False
    return True


class VllmEngine:
    def __init__(self, client: openai.OpenAI, chat: Chat) -> None:
        self._client, self._chat = client, chat
        chat.encode("")  # a tokenizer's first use may change its settings, which threads must not do side by side

    def complete(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        return side_by_side(partial(self._ask, sampling=sampling), requests, _IN_FLIGHT)

    def _ask(self, request: Request, sampling: Sampling) -> Completion:
        """An error of a server that has died is raised: it does not mean that the row is bad."""
        try:
            if can_be_certain(sampling) and not (request.json_schema or sampling.reasoning_effort):
                return self._watch(request, sampling)
            if sampling.max_tokens < self._chat.context:
                try:
                    return self._send(request, sampling, sampling.max_tokens)
                except openai.BadRequestError as error:
                    if not says_too_long(error.message):
                        raise
            # The cap is past the end of the context. With none, the server allows what the context leaves.
            return self._send(request, sampling, None)
        except openai.APIError as error:
            if isinstance(error, openai.BadRequestError) and says_too_long(error.message):
                return Completion(request.id, error=PROMPT_TOO_LONG)
            if isinstance(error, openai.APIConnectionError) or not is_healthy(self._client):
                raise
            print(f"vLLM refused row {request.id}: {error.message}", flush=True)
            return Completion(request.id, error=f"server error {getattr(error, 'status_code', 500)}")

    def _watch(self, request: Request, sampling: Sampling) -> Completion:
        """Works on tokens, so that a loop can be skipped through."""
        prompt, opened, room = self._chat.start(request.messages, sampling)
        if room < 1:
            return Completion(request.id, error=PROMPT_TOO_LONG)
        output = Output(self._client, prompt, room, sampling, request.seed)
        cut_off = output.write()
        return Completion(
            request.id, *self._chat.split(output.tokens, opened), cut_off, len(prompt), len(output.tokens)
        )

    def _send(self, request: Request, sampling: Sampling, max_tokens: int | None) -> Completion:
        schema = request.json_schema
        body: dict[str, Any] = {
            "messages": request.messages,
            "seed": request.seed,
            "max_completion_tokens": max_tokens,
            "response_format": response_format(schema),
            "return_prompt_text": True,
            "return_token_ids": True,
            **sampling.model_dump(include={"temperature", "top_p", "top_k", "reasoning_effort"}),
        }
        reply: Any = self._client.post("/chat/completions", body=body, cast_to=object)
        choice, usage = reply["choices"][0], reply["usage"]
        reasoning, final = choice["message"].get("reasoning"), choice["message"].get("content") or ""
        if reasoning is None:  # vLLM separates only gpt-oss's channels, and its text has lost special tokens
            opened = opens_reasoning(reply.get("prompt_text") or "") and not schema
            reasoning, final = self._chat.split(choice["token_ids"], opened)
        cut_off = choice["finish_reason"] == "length"
        return Completion(
            request.id, reasoning.strip(), final.strip(), cut_off, usage["prompt_tokens"], usage["completion_tokens"]
        )
