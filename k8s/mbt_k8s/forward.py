"""Reaches a port of one of the chart's pods, as `kubectl port-forward` does."""

import selectors
import socket
import threading
from contextlib import suppress
from http.client import HTTPConnection
from typing import Any

from kubernetes import client
from kubernetes.stream import portforward

from mbt_k8s.connection import Cluster
from mbt_k8s.diagnose import why_pending
from mbt_k8s.errors import ClusterError
from mbt_k8s.render import selector

_TIMEOUT_SECONDS = 300


class Forward:
    def __init__(self, cluster: Cluster, component: str, port: int) -> None:
        self._cluster, self._component, self._port = cluster, component, port

    def find_pod(self) -> str:
        cluster, where = self._cluster, f"namespace '{self._cluster.namespace}'"
        listed = cluster.call(cluster.core.list_namespaced_pod, label_selector=selector(self._component))["items"]
        pods = [pod for pod in listed if not pod["metadata"].get("deletionTimestamp")]
        if not listed:
            raise ClusterError(
                f"The mbt chart is not installed in {where}. Run `helm install mbt charts/mbt -n {cluster.namespace}`, "
                "choose another namespace with -n, or run on this machine with --runtime local."
            )
        if len({pod["metadata"]["labels"]["app.kubernetes.io/instance"] for pod in pods}) > 1:
            raise ClusterError(f"The mbt chart is installed more than once in {where}. Keep one release a namespace.")
        for pod in pods:
            if any(container["ready"] for container in pod["status"].get("containerStatuses", [])):
                return str(pod["metadata"]["name"])
        cause = "".join(f" ({why})" for pod in pods[:1] if (why := why_pending(pod, "controller.image")))
        raise ClusterError(
            f"The {self._component} in {where} is not ready{cause}. "
            f"See `kubectl describe pods -n {cluster.namespace} -l {selector(self._component)}`."
        )

    def open(self) -> Any:
        """A socket to the port."""
        # The client forwards by swapping a method of its ApiClient, so each connection has one of its own.
        core = client.CoreV1Api(client.ApiClient(self._cluster.api.configuration))
        try:
            connect = core.connect_get_namespaced_pod_portforward
            return portforward(connect, self.find_pod(), self._cluster.namespace, ports=str(self._port)).socket(
                self._port
            )
        except client.ApiException as error:
            denied = "403" in str(error.reason)
            cure = "Ask the cluster's admin for access to pods/portforward." if denied else "Try again in a moment."
            raise ClusterError(f"The port-forward to the {self._component} failed. {cure}") from error

    def http(self) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self._port)
        connection.sock = self.open()
        connection.sock.settimeout(_TIMEOUT_SECONDS)
        return connection

    def serve(self, listener: socket.socket) -> None:
        """Passes every connection of a listening socket on to the pod, for ever."""
        while True:
            threading.Thread(target=self._relay, args=(listener.accept()[0],), daemon=True).start()

    def _relay(self, near: socket.socket) -> None:
        with near, suppress(OSError, ClusterError), selectors.DefaultSelector() as ready:
            far = self.open()
            ready.register(near, selectors.EVENT_READ, (near, far))
            ready.register(far, selectors.EVENT_READ, (far, near))
            try:
                while True:
                    for key, _ in ready.select():
                        source, target = key.data
                        if not (data := source.recv(2**20)):
                            return
                        target.sendall(data)
            finally:
                far.close()
