"""Finds an endpoint's key. It is only ever in the environment."""

import os

from mbt_stages.errors import UserError
from mbt_stages.model import Endpoint


def api_key(endpoint: Endpoint) -> str:
    if not endpoint.api_key_env:
        return ""
    key = os.environ.get(endpoint.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise UserError(f"{endpoint.model} needs its key in {endpoint.api_key_env}. Set that variable.")
    return key
