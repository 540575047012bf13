"""The controller's HTTP API: each method of `Lab` is `POST /<method>`, with its arguments and result as JSON."""

import inspect
import json
import traceback
from collections.abc import Callable
from functools import cache
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from typing import Any, cast, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, create_model

from mbt_k8s.site import Site
from mbt_runner.experiment import Experiment
from mbt_runner.lab import Lab
from mbt_runner.status import Status
from mbt_stages.errors import UserError
from mbt_stages.settings import digest
from mbt_stages.stages import STAGES
from mbt_stages.work import Step

PORT = 8080
_METHODS = [name for name in vars(Lab) if not name.startswith("_")]
_VERSION = "Mbt-Version"


@cache
def _version() -> str:
    """Labs build their own images, from any commit. So this also hashes what can be asked, and with what."""
    calls = {method: [*inspect.signature(getattr(Lab, method)).parameters] for method in _METHODS}
    fields = [list(record.model_fields) for record in (Experiment, Step, Status, Site)]
    stages = {name: [stage.version, *stage.settings.model_fields] for name, stage in STAGES.items()}
    return f"{metadata.version('mbt-runner')}+{digest(calls, fields, stages)[:8]}"


@cache
def _types(method: str) -> tuple[type[BaseModel], TypeAdapter[Any]]:
    hints = get_type_hints(getattr(Lab, method), include_extras=True)
    result = TypeAdapter(hints.pop("return"))
    return create_model(
        method, __config__=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"), **hints
    ), result


def make_server(lab: Lab, port: int = PORT, is_healthy: Callable[[], bool] = lambda: True) -> ThreadingHTTPServer:
    """It listens on loopback only, so the one way in is a port-forward, which RBAC controls."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._send(HTTPStatus.OK if is_healthy() else HTTPStatus.SERVICE_UNAVAILABLE, b"")

        def do_POST(self) -> None:
            request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self._send(*self._answer(self.path.lstrip("/"), request))

        def _send(self, status: HTTPStatus, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def _answer(self, method: str, request: bytes) -> tuple[HTTPStatus, bytes]:
            try:
                if (theirs := self.headers.get(_VERSION)) != _version():
                    raise UserError(
                        f"This command is version {theirs}, and the controller {_version()}. "
                        "Install the command from the checkout that the images were built from."
                    )
                if method not in _METHODS:
                    raise UserError(f"The controller has no method '{method}'.")
                arguments, result = _types(method)
                return HTTPStatus.OK, result.dump_json(
                    getattr(lab, method)(**vars(arguments.model_validate_json(request)))
                )
            except (UserError, ValidationError) as error:
                return HTTPStatus.BAD_REQUEST, json.dumps(str(error)).encode()
            except Exception as error:
                traceback.print_exc()
                cause = lab.trouble() if isinstance(error, OSError) else ""
                message = cause or f"The controller failed: {error}. Its pod's log has more."
                return HTTPStatus.INTERNAL_SERVER_ERROR, json.dumps(message).encode()

        def log_message(self, format: str, *args: Any) -> None:
            """Status is polled every second, which would drown the controller's log."""

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


class _Remote:
    def __init__(self, connect: Callable[[], HTTPConnection]) -> None:
        self._connect = connect

    def __getattr__(self, method: str) -> Callable[..., Any]:
        arguments, result = _types(method)

        def call(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(getattr(Lab, method)).bind(None, *args, **kwargs).arguments
            request = arguments.model_validate(given).model_dump_json().encode()
            connection = self._connect()
            try:
                connection.request("POST", f"/{method}", request, {_VERSION: _version()})
                response = connection.getresponse()
                body = response.read()
            finally:
                connection.close()
            if response.status != HTTPStatus.OK:
                raise UserError(json.loads(body))
            return result.validate_json(body)

        return call


def remote_lab(connect: Callable[[], HTTPConnection]) -> Lab:
    """A stand-in for the controller's `Lab`."""
    return cast(Lab, _Remote(connect))
