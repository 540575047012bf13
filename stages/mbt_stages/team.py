"""How the pods of one Job share a step. Replicas need only the store, so each may start and end when it can."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from mbt_stages.engines.interface import Request
from mbt_stages.settings import digest

LEADER_VARIABLE, POD_VARIABLE = "MBT_LEADER", "JOB_COMPLETION_INDEX"
_CHUNKS_A_POD, _LARGEST_CHUNK = 16, 32


class LeftToPeer(Exception):
    """This pod has done its part of a step, and another will publish it."""


@dataclass(frozen=True)
class Team:
    pod: int
    size: int
    folder: Path
    """The Job's own folder among the step's attempts. A pod that replaces another finds it again."""

    def claimed(self, requests: Iterable[Request], total: int) -> Iterator[Request]:
        """The chunks that this pod is first to ask for, so a faster replica takes more.

        A claim is a symbolic link to the pod's number: making one is atomic even on NFS. It is named after the chunk's
        rows, so pods that disagree about what is left do some rows twice, and leave none out.
        """
        claims, rest = self.folder / "claims", iter(requests)
        claims.mkdir(parents=True, exist_ok=True)
        size = min(total // (_CHUNKS_A_POD * self.size) + 1, _LARGEST_CHUNK)
        while chunk := list(islice(rest, size)):
            claim = claims / digest([request.id for request in chunk])
            with suppress(FileExistsError):
                claim.symlink_to(str(self.pod))
            if claim.readlink().name == str(self.pod):
                yield from chunk
