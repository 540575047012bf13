"""Loads and calls a function that came with a spec. Only Jobs do this, never the controller."""

import math
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from mbt_stages.answers import extract_answer
from mbt_stages.errors import UserError
from mbt_stages.files import Row
from mbt_stages.function import Code
from mbt_stages.metrics import Scorer, score
from mbt_stages.store import Store
from mbt_stages.traces import trace_and_final

Use = Literal["filter", "transform", "reward", "metric"]
_RETURNS = {
    "filter": "True or False",
    "transform": "the new reasoning, as text",
    "reward": "a finite number",
    "metric": "a finite number, or None",
}


def row_for(question: Row, output: Row, scorer: Scorer) -> Row:
    """What a function is given. Its lists are copies, since a question is used again."""
    (reasoning, final), prediction = trace_and_final(output), extract_answer(output["final"])
    em, f1 = score(prediction, question["answer"], question["aliases"], scorer)
    return {
        **question,
        "aliases": list(question["aliases"]),
        "passages": [dict(passage) for passage in question["passages"]],
        "reasoning": reasoning,
        "final": final,
        "prediction": prediction,
        "em": float(em),
        "f1": float(f1),
        "tokens": output.get("tokens"),
        "cut_off": bool(output.get("cut_off")),
    }


def _failure(code: Code, error: BaseException, when: str) -> UserError:
    traceback.print_exception(error)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == code.file]
    where = f", at line {lines[-1]}" if lines else ""
    cure = "It may import only what is installed where Jobs run." if isinstance(error, ImportError) else "Mend it."
    return UserError(f"{code} failed {when}{where}: {type(error).__name__}: {error}. {cure}")


@cache
def load(code: Code, source: Path) -> Callable[[Row], Any]:
    module = sys.modules[f"user_{code.blob}"] = ModuleType(f"user_{code.blob}")  # dataclasses look for it there
    try:
        exec(compile(source.read_bytes(), code.file, "exec"), vars(module))
        function: Callable[[Row], Any] = getattr(module, code.function)
    except (Exception, SystemExit) as error:
        raise _failure(code, error, "to load") from error
    return function


def call(code: Code, use: Use, store: Store, row: Row) -> Any:
    function, when = load(code, store.blob(code.blob)), f"on question {row['id']}"
    try:
        value = function(row)
    except (Exception, SystemExit) as error:
        raise _failure(code, error, when) from error
    value = value.item() if getattr(value, "shape", None) == () else value  # of NumPy or torch
    if use in ("filter", "transform"):
        if isinstance(value, bool if use == "filter" else str):
            return value
    elif isinstance(value, int | float) and math.isfinite(value):
        return float(value)
    elif use == "metric" and value is None:
        return None
    raise UserError(f"{code} returned {value!r:.80} {when}. A {use} must return {_RETURNS[use]}.")
