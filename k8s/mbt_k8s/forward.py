"""Reaches a port of one of the chart's pods, as `kubectl port-forward` does."""

import selectors
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPConnection
from typing import Any

from kubernetes.stream.ws_client import create_websocket, get_websocket_url
from websocket import ABNF, WebSocketException

from mbt_k8s.connection import Cluster
from mbt_k8s.errors import ClusterError, NotInstalledError
from mbt_k8s.obstacles import why_pending
from mbt_k8s.render import selector

_TIMEOUT_SECONDS = 300
_DATA = b"\0"
"""A frame's first byte is its channel."""


class Forward:
    def __init__(self, cluster: Cluster, component: str, port: int) -> None:
        self._cluster, self._component, self._port = cluster, component, port

    def find_pod(self) -> str:
        cluster, where = self._cluster, f"namespace '{self._cluster.namespace}'"
        listed = cluster.call(cluster.core.list_namespaced_pod, label_selector=selector(self._component))["items"]
        pods = [pod for pod in listed if not pod["metadata"].get("deletionTimestamp")]
        if not listed:
            raise NotInstalledError(
                f"The mbt chart is not installed in {where}. Run `helm install mbt charts/mbt -n {cluster.namespace}`, "
                "choose another namespace with -n, or run on this machine with --runtime local."
            )
        if len({pod["metadata"]["labels"]["app.kubernetes.io/instance"] for pod in pods}) > 1:
            raise ClusterError(f"The mbt chart is installed more than once in {where}. Keep one release a namespace.")
        for pod in pods:
            if any(container["ready"] for container in pod["status"].get("containerStatuses", [])):
                return str(pod["metadata"]["name"])
        cause = "".join(f" {why}" for pod in pods[:1] if (why := why_pending(pod, image_value="controller.image")))
        raise ClusterError(
            f"The {self._component} in {where} is not ready.{cause} "
            f"See `kubectl describe pods -n {cluster.namespace} -l {selector(self._component)}`."
        )

    def http(self) -> HTTPConnection:
        tunnel, connection = self._open_tunnel(), HTTPConnection("127.0.0.1", self._port)
        connection.sock, near = socket.socketpair()
        connection.sock.settimeout(_TIMEOUT_SECONDS)
        threading.Thread(target=_relay, args=(near, lambda: tunnel), daemon=True).start()
        return connection

    def serve(self, listener: socket.socket) -> None:
        """Passes every connection of a listening socket on to the pod, for ever."""
        while True:
            threading.Thread(target=_relay, args=(listener.accept()[0], self._open_tunnel), daemon=True).start()

    def _open_tunnel(self) -> Any:
        settings = self._cluster.api.configuration
        path = f"/api/v1/namespaces/{self._cluster.namespace}/pods/{self.find_pod()}/portforward?ports={self._port}"
        headers = {auth["key"]: auth["value"] for auth in settings.auth_settings().values()}
        try:
            return create_websocket(settings, get_websocket_url(settings.host + path), headers)
        except (WebSocketException, OSError) as error:
            denied = getattr(error, "status_code", None) == HTTPStatus.FORBIDDEN
            cure = "Ask the cluster's admin for access to pods/portforward." if denied else "Try again in a moment."
            raise ClusterError(f"The port-forward to the {self._component} failed. {cure}") from error


def _relay(near: socket.socket, open_tunnel: Callable[[], Any]) -> None:
    """Copies both ways until either side ends.

    The client's own relay buffers without bound: a large download crawls, and is cut short when the pod hangs up.
    """
    with near, suppress(OSError, WebSocketException, ClusterError), selectors.DefaultSelector() as sockets:
        tunnel = open_tunnel()
        with tunnel.sock as far:
            for _ in range(2):  # the data channel and the error channel each start by naming the port
                tunnel.recv()
            sockets.register(near, selectors.EVENT_READ)
            sockets.register(far, selectors.EVENT_READ)
            while True:
                decrypted = isinstance(far, ssl.SSLSocket) and far.pending()
                if decrypted or sockets.select()[0][0].fileobj is far:
                    kind, frame = tunnel.recv_data(control_frame=True)
                    if kind == ABNF.OPCODE_BINARY and frame.startswith(_DATA):
                        near.sendall(frame[1:])
                    elif kind not in (ABNF.OPCODE_PING, ABNF.OPCODE_PONG):
                        return
                elif data := near.recv(2**16):
                    tunnel.send_binary(_DATA + data)
                else:
                    return
