"""Fixes the content of the models and datasets that a spec names: hub commits, and hashes of local files."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Self

from mbt_runner.hashes import remembered_sha256
from mbt_runner.pins import Pin, RepoKind, pin_name
from mbt_runner.spec.models import ModelSpec, SourceSpec
from mbt_stages.data.records import format_of
from mbt_stages.data.sources import Source
from mbt_stages.errors import UserError
from mbt_stages.function import Code
from mbt_stages.model import REPO_PATTERN, Weights
from mbt_stages.settings import digest
from mbt_stages.weights import CODE_FILES, MODEL_FILES

UNRESOLVED = "unresolved"
"""Stands for a commit that is not known."""

_OR_LOCAL = {"model": "Write a folder as ./name.", "dataset": "Give a file as its `path`."}

FindPin = Callable[[RepoKind, str, str], Pin]


def size_from_name(name: str) -> int:
    """A guess at the bytes of weights, from a name such as Qwen3-0.6B. gpt-oss comes in about four bits."""
    each = 0.55 if "gpt-oss" in name.lower() else 2
    sizes = re.findall(r"(?<![\w.])(\d+(?:\.\d+)?)([bm])\b", name.lower().replace("_", "-"))
    return int(each * max((float(number) * {"b": 1e9, "m": 1e6}[unit] for number, unit in sizes), default=1e9))


class Sources:
    def __init__(self, find_pin: FindPin | None, *, tolerant: bool = False) -> None:
        """Without `find_pin` no commit is looked up. If `tolerant`, a failed look-up is noted instead of raised."""
        self._find_pin, self._tolerant = find_pin, tolerant
        self._pins: dict[tuple[RepoKind, str, str], Pin] = {}
        self._hashes: dict[Path, str] = {}
        self.folders: dict[str, Path] = {}
        """Of local models, by the digest of their weights."""
        self.problems: list[str] = []

    @property
    def files(self) -> dict[str, Path]:
        """The local files that steps will read, by hash."""
        return {sha: path for path, sha in self._hashes.items()}

    @property
    def pins(self) -> dict[str, Pin]:
        return {pin_name(*wanted): pin for wanted, pin in self._pins.items() if pin.commit != UNRESOLVED}

    def with_pins_of(self, other: "Sources") -> Self:
        self._pins |= other._pins
        return self

    def weights(self, model: ModelSpec) -> Weights:
        if model.endpoint:
            return Weights(name=model.model, size=0)
        if (folder := Path(model.model)).is_absolute():
            patterns = [*MODEL_FILES, *[CODE_FILES] * bool(model.trust_remote_code)]
            paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
            size = sum(path.stat().st_size for path in paths if path.suffix == ".safetensors")
            weights = Weights(name=folder.name, size=size, files={path.name: self._hash(path) for path in paths})
            self.folders[digest(weights)] = folder
            return weights
        pin = self._pin("model", model.model, model.revision)
        return Weights(name=model.model, size=pin.size, hub=model.model, commit=pin.commit)

    def data(self, source: SourceSpec) -> Source:
        if source.path:
            path = Path(source.path)
            return Source(name=path.name, blob=self._hash(path), suffix=format_of(path.name))
        assert source.hub
        commit = self._pin("dataset", source.hub, source.revision).commit
        return Source(
            name=source.hub, hub=source.hub, commit=commit, **source.model_dump(include={"config", "split", "file"})
        )

    def code(self, function: str) -> Code:
        file, _, name = function.rpartition(":")
        return Code(file=Path(file).name, blob=self._hash(Path(file)), function=name)

    def _hash(self, path: Path) -> str:
        if path not in self._hashes:
            self._hashes[path] = remembered_sha256(path)
        return self._hashes[path]

    def _pin(self, kind: RepoKind, repo: str, revision: str | None) -> Pin:
        if not re.match(REPO_PATTERN, repo):
            raise UserError(f"'{repo}' is not the name of a {kind} on the hub. {_OR_LOCAL[kind]}")
        wanted = (kind, repo, revision or "main")
        if wanted not in self._pins:
            self._pins[wanted] = Pin(commit=UNRESOLVED, size=size_from_name(repo))
            try:
                if self._find_pin:
                    self._pins[wanted] = self._find_pin(*wanted)
            except UserError as error:
                if not self._tolerant:
                    raise
                self.problems.append(str(error))
        return self._pins[wanted]
