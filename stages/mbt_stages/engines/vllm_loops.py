"""Speculation for outputs that loop, done by vLLM's client, so that other outputs pay nothing for it.

vLLM's own n-gram speculation would slow every request: it needs the older model runner. Here an output is streamed.
Once it repeats itself, the rest of the loop is sent as a prompt, which vLLM reads many times faster than it writes.
Only tokens that sampling was certain to choose are kept, so the distribution of outputs is unchanged.
"""

from itertools import takewhile
from typing import Any

import openai

from mbt_stages.engines.interface import Sampling
from mbt_stages.engines.loops import continued, is_certain, period_of
from mbt_stages.settings import row_seed

LOOK_EVERY = 64
"""Tokens in each streamed message."""
_GROWTH = 8
_READ_PER_WRITTEN = 8
"""After a wrong guess, one token is written for each of this many that were read. That bounds the waste."""


class Output:
    def __init__(self, client: openai.OpenAI, prompt: list[int], room: int, sampling: Sampling, seed: int) -> None:
        self._client, self._prompt, self._room, self._sampling, self._seed = client, prompt, room, sampling, seed
        self.tokens: list[int] = []

    def write(self) -> bool:
        """Returns whether it was cut off."""
        not_before = 0
        while not (finish := self._stream(not_before)):
            read = self._skip_ahead()
            not_before = len(self.tokens) + read // _READ_PER_WRITTEN
        return finish == "length"

    def _stream(self, not_before: int) -> str:
        """Writes to the end and returns why it ended, or stops at a loop and returns nothing."""
        tokens, looked = self.tokens, max(len(self.tokens), not_before)
        body = {
            "prompt": self._prompt + tokens,
            "max_tokens": self._room - len(tokens),
            "seed": row_seed(self._seed, "from", len(tokens)) if tokens else self._seed,  # no draw is used twice
            "return_token_ids": True,
            "stream": True,
            **self._sampling.model_dump(include={"temperature", "top_p", "top_k"}),
        }
        stream_type = openai.Stream[Any]
        with self._client.post(
            "/completions", body=body, cast_to=object, stream=True, stream_cls=stream_type
        ) as stream:
            finish = ""
            for message in stream:
                tokens += message["choices"][0]["token_ids"]
                finish = message["choices"][0]["finish_reason"] or ""
                # At fixed lengths, so that a seed's output does not depend on how messages were timed.
                while (length := looked + LOOK_EVERY) < len(tokens):
                    looked = length
                    if length + 2 * LOOK_EVERY < self._room and period_of(tokens[:length]):
                        del tokens[length:]
                        return ""
        if not finish:
            raise RuntimeError("vLLM ended a reply before its output")
        return finish

    def _skip_ahead(self) -> int:
        """Adds what is certain of the loop, but never an output's last token. Returns the length of its last prompt."""
        tokens, period = self.tokens, period_of(self.tokens)
        count = min(len(tokens), 4 * LOOK_EVERY)  # a short first guess, since a loop that has just begun may still end
        while True:
            draft = continued(tokens, period, min(count, self._room - len(tokens) - 1))
            prompt = self._prompt + tokens + draft
            body = {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0}
            reply: Any = self._client.post("/completions", body=body, cast_to=object)
            rated = zip(draft, reply["choices"][0]["prompt_logprobs"][-len(draft) :], strict=True)
            certain = [token for token, _ in takewhile(lambda pair: self._is_certain(*pair), rated)]
            tokens += certain
            if len(certain) < count or len(tokens) + 1 == self._room:
                return len(prompt)
            count = (_GROWTH - 1) * (len(self._prompt) + len(tokens))

    def _is_certain(self, token: int, ratings: dict[str, Any]) -> bool:
        return is_certain(ratings[str(token)]["logprob"], ratings[str(token)]["rank"], self._sampling)
