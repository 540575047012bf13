"""How a spec names a function of the user's, and what can be checked of it without running it."""

import ast
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from mbt_stages.errors import UserError, suggest

MAX_BYTES = 2**20
_FUNCTION = r"(.+\.py):(\w+)"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def split_function(text: str) -> tuple[str, str] | None:
    """The file and the name."""
    found = re.fullmatch(_FUNCTION, text)
    return (found[1], found[2]) if found else None


def functions_or(kind: str, names: Collection[str]) -> BeforeValidator:
    """For text that is one of the names, or a function."""

    def check(value: Any) -> str:
        if split_function(text := str(value)):
            return text
        if not names or ".py" in text or ":" in text:
            raise ValueError(f"write a function of your own as file.py:name, not as '{text}'.")
        if text.lower() not in names:
            raise ValueError(f"unknown {kind} '{text}'. {suggest(text, names)} Or name your own, as file.py:function.")
        return text.lower()

    own: Any = {"type": "string", "pattern": f"^{_FUNCTION}$", "title": "file.py:function"}
    schema = WithJsonSchema({"anyOf": [{"enum": [*names]}, own]} if names else own)
    return BeforeValidator(check, json_schema_input_type=Annotated[str, schema])


def _names_in(tree: ast.Module) -> list[str]:
    names = []
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS):
            names.append(node.name)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name)
    assigned = (node for line in tree.body if not isinstance(line, _DEFINITIONS) for node in ast.walk(line))
    return names + [node.id for node in assigned if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _refuse_neighbours(tree: ast.Module, path: Path) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
            is_beside = any((path.parent / f"{name}.py").is_file() for name in modules if name != path.stem)
            if is_beside or (isinstance(node, ast.ImportFrom) and node.level):
                raise UserError(
                    f"{path}:{node.lineno} imports a file beside it, and only this one travels. Copy it in."
                )


def check_function(text: str) -> None:
    file, name = split_function(text) or ("", "")
    if not (path := Path(file)).is_file():
        raise UserError(f"there is no file {path}. Paths start from the spec's folder.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 2**20} MiB. Check the path.")
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError) as error:
        line, said = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise UserError(f"{path}:{line} is not valid Python: {said}.") from error
    if name not in (names := _names_in(tree)):
        functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        raise UserError(f"{path} has no function `{name}`. {suggest(name, functions or names)}")
    _refuse_neighbours(tree, path)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == name and not node.decorator_list:
            places = len(node.args.posonlyargs) + len(node.args.args)
            if places - len(node.args.defaults) > 1 or not (places or node.args.vararg):
                raise UserError(f"{path}:{node.lineno}: `{name}` is called with one row. Write `def {name}(row):`.")
