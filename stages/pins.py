"""Prints the project's pinned versions, as a constraints file for the images' pip."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))
print(*project["tool"]["uv"]["constraint-dependencies"], sep="\n")
