"""What the clients of vLLM and of other servers share."""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from queue import SimpleQueue
from typing import Any

from mbt_stages.engines.interface import Completion, Request

_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|max_model_len|model length|prompt is too long|input token count|max_new_tokens"
)


def says_too_long(message: str) -> bool:
    return bool(_TOO_LONG.search(message.lower()))


def response_format(schema: dict[str, Any] | None) -> dict[str, Any] | None:
    return schema and {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}}


def side_by_side(ask: Callable[[Request], Completion], requests: Iterable[Request], most: int) -> Iterator[Completion]:
    """Takes a request only when there is room for it, which leaves the rest to other replicas."""
    rest, landed = iter(requests), SimpleQueue[Future[Completion]]()
    pool = ThreadPoolExecutor(most)

    def send(count: int) -> int:
        futures = [pool.submit(ask, request) for request in islice(rest, count)]
        for future in futures:
            future.add_done_callback(landed.put)
        return len(futures)

    try:
        flying, errors = send(most), list[BaseException]()
        while flying:
            future, flying = landed.get(), flying - 1
            if error := future.exception():
                errors.append(error)
            else:
                flying += 0 if errors else send(1)
                yield future.result()
        if errors:  # only now, since those in flight have been paid for
            raise errors[0]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
