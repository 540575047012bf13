"""Posts to an OpenAI-compatible server, and waits out its rate limits and outages."""

import random
import time
from http import HTTPStatus
from itertools import count
from typing import Any

import httpx

from mbt_stages.engines.api_keys import api_key
from mbt_stages.engines.replies import Reply, read_reply
from mbt_stages.engines.throttle import Throttle, UnavailableError, asked_to_wait
from mbt_stages.errors import UserError
from mbt_stages.model import Endpoint

PATIENCE_SECONDS = 1800
"""How long it may go without answering any request."""
FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1.0, 60
_TIMEOUT = httpx.Timeout(2700, connect=20)  # a server may say nothing while its model reasons
_SHOWN = 400
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)


class RefusedError(Exception):
    """The server will not take this request, or keeps failing on it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, endpoint: Endpoint, patience: float) -> None:
        self._endpoint, self._patience, self._key = endpoint, patience, api_key(endpoint)
        self._throttle, self._answered = Throttle(endpoint.concurrency), time.monotonic()
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=_TIMEOUT,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=endpoint.concurrency),
        )
        self.name = f"{endpoint.model} at {endpoint.url}"

    def close(self) -> None:
        self._throttle.close()
        self._http.close()

    def post(self, body: dict[str, Any], tries: int | None = None) -> Reply:
        """`tries` bounds the server's errors, and not its rate limits."""
        errors, began = 0, time.monotonic()
        for attempt in count():
            with self._throttle.turn():
                status, reply, said, asked = self._once(body)
                self._raise_if_final(status, said)
                wait = min(FIRST_WAIT_SECONDS * 2 ** min(attempt, 10), _LONGEST_WAIT_SECONDS) * random.uniform(0.5, 1)
                is_limit = status == HTTPStatus.TOO_MANY_REQUESTS or (asked > 0 and not reply)
                wait = min(asked, self._patience) if asked > 0 else wait
                if is_limit and self._throttle.pause(wait):
                    print(f"{self.name} is busy ({status}). Waiting {wait:.1f} s.", flush=True)
            if reply:
                self._answered = time.monotonic()
                self._throttle.widen()
                return reply
            if time.monotonic() + wait - max(self._answered, began) > self._patience:
                raise UnavailableError(f"{self.name} does not answer: {said}", is_limit)
            if not is_limit:
                if tries and (errors := errors + 1) >= tries:
                    raise RefusedError(status, said)
                time.sleep(wait)
        raise AssertionError

    def _once(self, body: dict[str, Any]) -> tuple[int, Reply | None, str, float]:
        """The status, and then the reply, or else what went wrong and how long it asks to be left alone."""
        try:
            response = self._http.post(f"{self._endpoint.url}/chat/completions", json=body)
        except httpx.RequestError as error:
            return HTTPStatus.BAD_GATEWAY, None, self._safe(f"{type(error).__name__}: {error}"), 0
        if response.is_success and (reply := read_reply(response.text)):
            return response.status_code, reply, "", 0
        said = self._safe(f"{response.status_code} {response.text}", from_end=response.is_success)
        return response.status_code, None, said, asked_to_wait(response.headers)

    def _safe(self, text: str, from_end: bool = False) -> str:
        """Some servers quote a key that they refuse."""
        text = " ".join((text.replace(self._key, "***") if self._key else text).split())
        return text[-_SHOWN:] if from_end else text[:_SHOWN]

    def _raise_if_final(self, status: int, said: str) -> None:
        # A moderated row gets a 403, and one that alone is over a minute's allowance a 429.
        if status in (*_REFUSALS, HTTPStatus.FORBIDDEN) or "request too large" in said.lower():
            raise RefusedError(status, said)
        if status == HTTPStatus.PAYMENT_REQUIRED or "insufficient_quota" in said:
            raise UserError(f"{self.name} says: {said} Add credit, and `mbt-run apply` goes on from here.")
        if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _PASSING:
            denied = status == HTTPStatus.UNAUTHORIZED
            cure = "its `api_key_env`" if denied else "its `model`, and its `endpoint`, which usually ends in /v1"
            raise UserError(f"{self.name} says: {said} Check {cure}.")
