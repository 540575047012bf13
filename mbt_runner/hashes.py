"""Remembers the hashes of large files, so that a command does not read a model's weights or a dataset again."""

import os
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from mbt_stages.files import read_record, write_record
from mbt_stages.model import Sha256
from mbt_stages.settings import digest
from mbt_stages.store import sha256

_LARGE = 2**23
_NO_HOME = (OSError, RuntimeError)  # which costs only time
_SETTLED_SECONDS = 3
"""A file system's clock is coarse, so a file that changed more recently may change again unseen."""


class _Entry(BaseModel):
    version: tuple[int, ...]
    sha256: Sha256


def _record_of(path: Path) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "mbt-runner", "hashes", digest(str(path.resolve())))


def remembered_sha256(path: Path) -> str:
    """Any write moves a file's change time, which no tool can set back."""
    stat = path.stat()
    if stat.st_size < _LARGE or time.time() - stat.st_ctime < _SETTLED_SECONDS:
        return sha256(path)
    version = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    with suppress(*_NO_HOME, ValidationError):
        if (entry := read_record(_record_of(path), _Entry)) and entry.version == version:
            return entry.sha256
    entry = _Entry(version=version, sha256=sha256(path))
    with suppress(*_NO_HOME):
        write_record(_record_of(path), entry)
    return entry.sha256
