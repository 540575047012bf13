"""A result, and a clean process to take one in."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Figure:
    name: str
    ratio: float | None
    """The baseline's cost over ours, or a limit over what we took. None if this machine cannot measure it."""
    target: float
    detail: str


def faster(name: str, baseline: float, ours: float, target: float, detail: str = "") -> Figure:
    return Figure(name, baseline / ours, target, f"{ours:.3g} s against {baseline:.3g} s{detail}")


def alone(function: Callable[..., T], *arguments: Any) -> T:
    """Neither side inherits the other's memory, caches or distributed state."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
