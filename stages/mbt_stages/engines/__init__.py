"""Engines answer requests for completions. A stage never knows which one it has."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mbt_stages.engines.interface import Engine
from mbt_stages.errors import UserError
from mbt_stages.hardware import visible_gpus
from mbt_stages.model import Endpoint, Model


def has_vllm() -> bool:
    return shutil.which("vllm") is not None


def can_use_vllm(model: Model) -> bool:
    """Whether vLLM is installed. A model that asks for it where it is not is refused. This imports no torch."""
    installed = has_vllm()
    if model.engine == "vllm" and not installed:
        raise UserError(
            "`engine: vllm` needs vLLM. In the checkout, run `uv sync --extra gpu` or `pip install '.[gpu]'`."
        )
    return installed


def uses_vllm(model: Model) -> bool:
    return can_use_vllm(model) and (model.engine == "vllm" if model.engine else visible_gpus() > 0)


@contextmanager
def open_endpoint(endpoint: Endpoint) -> Iterator[Engine]:
    from mbt_stages.engines.endpoint import EndpointEngine

    with closing(EndpointEngine(endpoint)) as engine:
        yield engine


@contextmanager
def open_engine(folder: Path, model: Model) -> Iterator[Engine]:
    if uses_vllm(model):
        from mbt_stages.engines.vllm_server import serve

        with serve(folder, model) as engine:
            yield engine
    else:
        from mbt_stages.engines.transformers import TransformersEngine

        yield TransformersEngine(folder, model)
