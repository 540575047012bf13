"""Whether a folder can serve as a store just now."""

import errno
import os
import uuid
from contextlib import suppress
from pathlib import Path

FULL = "Free space with `mbt-run gc`, or enlarge the volume."
_PROBE_BYTES = 2**20


def trouble(root: Path) -> str:
    """The cause and the cure, or nothing. It writes, since a quota does not show in the free space."""
    probe = root / f".probe.{uuid.uuid4().hex}"
    hard, soft = probe.with_name(f"{probe.name}.hard"), probe.with_name(f"{probe.name}.soft")
    try:
        root.mkdir(parents=True, exist_ok=True)
        with probe.open("wb") as file:
            file.write(os.urandom(_PROBE_BYTES))  # zeros may be compressed away
            file.flush()
            os.fsync(file.fileno())
        hard.hardlink_to(probe)
        soft.symlink_to(probe.name)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"The store is full. {FULL} Work goes on once there is room."
        if error.filename2:
            return f"The store {root} cannot hold links ({error.strerror}). Put it on a file system that can."
        return (
            f"The store {root} cannot be written to by user {os.getuid()} ({error.strerror}). "
            "Give the folder to that user. On a cluster, `site.user` can instead be set to its owner."
        )
    finally:
        for path in (soft, hard, probe):
            with suppress(OSError):
                path.unlink()
    return ""


def bytes_in(folder: Path) -> int:
    """On disk. Files may come and go meanwhile."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_blocks * 512
    return total
