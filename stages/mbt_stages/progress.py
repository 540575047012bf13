"""What a pod says about itself while it works, and about a step that it could not finish."""

import errno
import os
import time
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from mbt_stages.errors import UserError
from mbt_stages.volume import FULL

Cause = Literal["error", "memory", "stall", "node"]
"""A fault of the `node` uses up no attempt."""
_REPEATING = (AttributeError, ImportError, NotImplementedError, TypeError, ValidationError)
"""Faults of the code or of the image."""


class Progress(BaseModel):
    """The step that one pod of a Job is at."""

    key: str
    note: str = ""
    error: str = ""
    """What ended a pod of a gang. Only the scheduler can tell whether it merely lost its peer."""


class Tally(BaseModel):
    """How far one pod has got with one attempt."""

    job: str
    pod: int
    gpu_seconds: float
    done: int
    inherited: int
    """The part of `done` that earlier Jobs did, which every replica counts."""
    total: int
    rate: float
    """Of `done`, a second."""


class Failure(BaseModel):
    message: str
    permanent: bool = False
    cause: Cause = "error"
    time: float = Field(default_factory=time.time)

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, UserError):
            return cls(message=str(error), permanent=True)
        # torch and safetensors wrap the system's error in their own, and keep only its text.
        if any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
            return cls(message=f"A write found no room ({error}). If that was in the store: {FULL}")
        return cls(message=f"{type(error).__name__}: {error}".strip(), permanent=isinstance(error, _REPEATING))
