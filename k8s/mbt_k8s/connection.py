"""A connection to one namespace, whose failures say what to do."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from kubernetes import client, config
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger
from pydantic import ValidationError
from urllib3.exceptions import HTTPError

from mbt_k8s.errors import ClusterError, RefusedError
from mbt_k8s.obstacles import Object

_TIMEOUT_SECONDS = (10, 30)
_OR_LOCAL = "or run on this machine with --runtime local"

logging.getLogger("urllib3").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Cluster:
    api: Any
    namespace: str

    @classmethod
    def from_kubeconfig(cls, context: str | None, namespace: str | None) -> "Cluster":
        """The context and namespace are chosen as kubectl chooses them."""
        path, settings = os.environ.get("KUBECONFIG") or "~/.kube/config", client.Configuration()
        try:
            # `load_kube_config` does the same, but does not say which context it chose.
            loader = KubeConfigLoader(
                KubeConfigMerger(path).config or {}, active_context=context, config_base_path=None
            )
            loader.load_and_set(settings)
        except Exception as error:  # a broken file raises whatever its parser does
            wanted = f"context '{context}'" if context else "current context"
            raise ClusterError(
                f"No cluster is set up: {path} has no usable {wanted}. Set KUBECONFIG or --context, {_OR_LOCAL}."
            ) from error
        settings.retries = 0
        return cls(
            client.ApiClient(settings), namespace or loader.current_context["context"].get("namespace") or "default"
        )

    @classmethod
    def from_inside(cls, namespace: str) -> "Cluster":
        settings = client.Configuration()
        config.load_incluster_config(settings)
        settings.proxy = None  # the site's is for the hub
        return cls(client.ApiClient(settings), namespace)

    @property
    def core(self) -> Any:
        return client.CoreV1Api(self.api)

    @property
    def batch(self) -> Any:
        return client.BatchV1Api(self.api)

    def identity(self) -> Object:
        """Whom the API server takes the caller for. Anyone may ask."""
        ask, review = client.AuthenticationV1Api(self.api).create_self_subject_review, {"kind": "SelfSubjectReview"}
        reply = self.call_outside(
            ask, body={**review, "apiVersion": "authentication.k8s.io/v1"}, tolerate=HTTPStatus.FORBIDDEN
        )
        return dict(reply["status"]["userInfo"]) if reply else {}

    def nodes(self) -> list[Object]:
        """None, for a user who may not see them."""
        return list(self.call_outside(self.core.list_node, tolerate=HTTPStatus.FORBIDDEN).get("items", []))

    def quotas(self) -> list[Object]:
        return list(self.call(self.core.list_namespaced_resource_quota, tolerate=HTTPStatus.FORBIDDEN).get("items", []))

    def call(self, method: Callable[..., Any], **arguments: Any) -> Object:
        """Calls a namespaced method of the client, and returns the reply as plain data."""
        return self.call_outside(method, namespace=self.namespace, **arguments)

    def call_outside(
        self, method: Callable[..., Any], *, tolerate: HTTPStatus | None = None, **arguments: Any
    ) -> Object:
        try:
            reply = method(_preload_content=False, _request_timeout=_TIMEOUT_SECONDS, **arguments)
            found: Object = json.loads(reply.data)
        except client.ApiException as error:
            if error.status == tolerate:
                return {}
            raise self._explain(error) from error
        except ValidationError as error:  # the client checks an object before it sends it
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise RefusedError("; ".join(faults)) from error
        except HTTPError as error:
            raise self._unreachable() from error
        return found

    def _unreachable(self) -> ClusterError:
        host = self.api.configuration.host
        return ClusterError(f"The cluster at {host} cannot be reached. Check the network and --context, {_OR_LOCAL}.")

    def _explain(self, error: Any) -> ClusterError:
        if not error.status:
            return self._unreachable()
        try:
            message = json.loads(error.body)["message"]
        except (TypeError, ValueError, KeyError):
            message = error.reason
        if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
            return RefusedError(message)
        cures = {401: " Log in to the cluster again.", 403: " Ask the cluster's admin for access."}
        return ClusterError(f"The cluster answered: {message}.{cures.get(error.status, '')}")
