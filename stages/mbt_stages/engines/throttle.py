"""Paces all the requests to one endpoint together."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime


class UnavailableError(Exception):
    """The endpoint has answered nothing for too long. A later attempt resumes from the journal."""

    def __init__(self, message: str, is_busy: bool = False) -> None:
        super().__init__(message)
        self.is_busy = is_busy


def asked_to_wait(headers: Mapping[str, str]) -> float:
    """In seconds, or 0."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return 0


class Throttle:
    """A rate limit pauses every request and halves how many run at once. Replies then widen that again."""

    def __init__(self, most: int) -> None:
        self._most, self._width, self._flying = most, float(most), 0
        self._resume, self._closed = 0.0, False
        self._changed = threading.Condition()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._changed:
            while not self._closed and (
                (wait := self._resume - time.monotonic()) > 0 or self._flying >= int(self._width)
            ):
                self._changed.wait(wait if wait > 0 else None)
            if self._closed:
                raise UnavailableError("The step has ended.")
            self._flying += 1
        try:
            yield
        finally:
            with self._changed:
                self._flying -= 1
                self._changed.notify_all()

    def widen(self) -> None:
        with self._changed:
            self._width = min(self._width + 1 / self._width, self._most)

    def pause(self, seconds: float) -> bool:
        """Whether this starts a pause. The refusals that land during one are all of the same burst."""
        with self._changed:
            if is_new := time.monotonic() >= self._resume:
                self._width = max(self._width / 2, 1)
            self._resume = max(self._resume, time.monotonic() + seconds)
            return is_new

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
