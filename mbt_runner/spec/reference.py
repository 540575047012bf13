"""The spec's JSON Schema as a page of the manual."""

import json
import re
from typing import Any

_HEAD = """# Spec reference

Every field of a [spec](specs.md). `mbt-run schema --format markdown` writes this page from the schema.
"""
_TITLES = {
    "Spec": "Top level",
    "MethodEntry": "Entry",
    "ModelSpec": "Model",
    "OwnMetric": "Own metric",
    "PhaseChange": "Phase",
    "EngineOptions": "Engine options",
    "SftOptions": "SFT",
    "GrpoSpec": "GRPO",
    "TokenSkipOptions": "TokenSkip",
    "LimoProOptions": "LIMOPro",
}
_TYPES = {"string": "text", "boolean": "`true`, `false`", "integer": "integer", "number": "number", "object": "mapping"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_LONG_LISTS = {"mbt-s": "[method](methods.md#methods)", "llm": "[metric](methods.md#metrics)"}
_BASES = {"TeacherSpec": "ModelSpec", "JudgeSpec": "ModelSpec", "PrunerSpec": "ModelSpec"}


def _title(name: str) -> str:
    return _TITLES.get(name, name.removesuffix("Spec"))


def _link(name: str) -> str:
    return f"[{_title(name)}](#{_title(name).lower().replace(' ', '-')})"


def _kinds(field: dict[str, Any]) -> list[str]:
    if "$ref" in field:
        return [_link(field["$ref"].rpartition("/")[2])]
    if options := field.get("anyOf") or field.get("oneOf"):
        kinds = list(dict.fromkeys(kind for option in options for kind in _kinds(option)))
        if lists := [kind for kind in kinds if kind.startswith("list of ")]:
            return [lists[0].replace("list of", "one or a list of") if len(kinds) > 1 else lists[0]]
        return [kind for kind in kinds if kind != "text" or not any("](#" in other for other in kinds)]
    if choices := field.get("enum"):
        return [link for name, link in _LONG_LISTS.items() if name in choices] or [f"`{name}`" for name in choices]
    if field.get("title") == "file.py:function":
        return ["`file.py:function`"]
    if field.get("type") == "array":
        return [f"list of {', '.join(_kinds(field['items']))}"]
    inner = next(iter(field.get("patternProperties", {}).values()), field.get("additionalProperties"))
    if isinstance(inner, dict) and "](#" in (named := ", ".join(_kinds(inner))) and "JsonValue" not in named:
        return [f"mapping to {named}"]
    bounds = " and ".join(
        f"{sign} {field[bound]}" for bound, sign in _BOUNDS.items() if field.get(bound, 2**32) < 2**32
    )
    return [f"{_TYPES[field['type']]} {bounds}".strip()] if field.get("type") in _TYPES else []


def _default(field: dict[str, Any]) -> str:
    value = field.get("default")
    value = value.get("model") if isinstance(value, dict) else value
    text = value if isinstance(value, str) else json.dumps(value)
    return "" if value is None or isinstance(value, dict) or "Default:" in field["description"] else f"`{text}`"


def reference(schema: dict[str, Any]) -> str:
    kinds, page, queue = {**schema["$defs"], "Spec": schema}, [_HEAD], ["Spec"]
    for name in queue:
        kind, base = kinds[name], _BASES.get(name)
        queue += [found for found in dict.fromkeys(re.findall(r'#/\$defs/(\w+)"', json.dumps(kind["properties"])))
                  if found not in queue and "properties" in kinds[found]]  # fmt: skip
        inherited = kinds[base]["properties"] if base else {}
        rows = [
            f"| `{key}` | {', '.join(_kinds(field))} | {_default(field)} | {' '.join(field['description'].split())} |"
            for key, field in sorted(
                kind["properties"].items(), key=lambda item: item[0] != "model" or name == "MethodEntry"
            )
            if field != inherited.get(key)
        ]
        also = f" It also has the fields of a {_link(base)}." if base else ""
        table = "\n".join(["| Field | Takes | Default | Meaning |", "|---|---|---|---|", *rows])
        page.append(f"## {_title(name)}\n\n{kind['description']}{also}\n\n{table}\n")
    return "\n".join(page)
