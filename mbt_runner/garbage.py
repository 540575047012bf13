"""Finds and removes what no experiment and no running Job needs. It needs no free space."""

import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from graphlib import TopologicalSorter
from pathlib import Path

from pydantic import BaseModel

from mbt_runner.admission import blobs_of
from mbt_runner.experiment import Experiment
from mbt_stages.settings import digest
from mbt_stages.store import CHECKPOINT, Store
from mbt_stages.tracking.receipts import artifact_root, void_receipts
from mbt_stages.weights import download_key
from mbt_stages.work import Step

_UPLOAD_SECONDS = 3600
"""A partial upload that has not grown for this long has been given up."""


class Garbage(BaseModel):
    name: str
    path: str
    """Within the store."""
    bytes: int = 0


def _files(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for file in [Path(parent, name) for parent, _, names in os.walk(path) for name in names] or [path]:
        with suppress(FileNotFoundError):
            yield file, file.lstat()


def _with_sources(steps: dict[str, Step], known: dict[str, Step]) -> dict[str, Step]:
    """So whatever is left out goes together with all that was made from it."""
    unread = list(steps.values())
    while unread:
        for key in unread.pop().made_from:
            if key not in steps and key in known:
                steps[key] = known[key]
                unread.append(known[key])
    return steps


def _unneeded(store: Store, experiments: list[Experiment], live_jobs: Set[str]) -> Iterator[tuple[str, Path]]:
    """In an order that is safe to stop in: a step comes before what it was made from."""
    root, jobs = store.root, store.jobs()
    finished = {key: manifest.step for key in store.finished() if (manifest := store.manifest(key))}
    live = store.open_jobs() | live_jobs
    running = {step.key: step for job in jobs if job.name in live for step in job.steps}
    needed = _with_sources(
        {key: step for found in experiments for key, step in found.steps.items()} | running, finished
    )
    weights = [step.model.weights for step in needed.values() if step.model]
    keys = needed.keys() | map(download_key, weights)
    names = {step.key: step.name for job in jobs for step in job.steps}

    for path in sorted((root / "attempts").glob("*")):
        if path.name not in running and (path.name not in keys or path.name in finished):
            yield f"unfinished {names.get(path.name, path.name)}", path
    order = TopologicalSorter({key: step.made_from for key, step in sorted(finished.items())}).static_order()
    unneeded = finished.keys() - keys
    yield from ((finished[key].name, store.step(key)) for key in reversed([*order]) if key in unneeded)
    yield from (("failures", path) for path in (root / "failures").glob("*") if path.name not in keys)
    for job in jobs:
        if job.name not in live and keys.isdisjoint(step.key for step in job.steps):
            yield "logs", store.job_folder(job.name)
    folders = {digest(found.files) for found in weights}
    blobs = set[str]().union(*map(blobs_of, needed.values()))
    for path in (*(root / "folders").glob("*"), *(root / "blobs").glob("*")):
        is_growing = path.name.startswith(".") and time.time() - path.stat().st_mtime < _UPLOAD_SECONDS
        if path.name not in folders | blobs and not is_growing:
            yield "copies of users' files", path


def find_garbage(store: Store, experiments: list[Experiment], live_jobs: Set[str]) -> list[Garbage]:
    found, inodes = [], set[int]()
    left_over = (("left by a gc that was stopped", path) for path in _trash(store))
    for name, path in (*left_over, *_unneeded(store, experiments, live_jobs)):
        sizes = {stat.st_ino: stat.st_blocks * 512 for _, stat in _files(path) if stat.st_ino not in inodes}
        found.append(Garbage(name=name, path=str(path.relative_to(store.root)), bytes=sum(sizes.values())))
        inodes.update(sizes)
    # MLflow's checkpoints are hard links, which would keep the space.
    for folder in artifact_root(store).glob(f"*/*/artifacts/{CHECKPOINT}"):
        if any(stat.st_ino in inodes for _, stat in _files(folder)):
            found.insert(0, Garbage(name="their links in MLflow", path=str(folder.relative_to(store.root))))
    return found


def _trash(store: Store) -> list[Path]:
    return sorted(store.root.glob(".trash.*"))


def set_aside(store: Store, paths: Iterable[Path]) -> None:
    """One rename each, so that no step is ever seen in part."""
    for path in paths:
        if path.parent.name == "steps" or (path.parent.name == "attempts" and not store.step(path.name).exists()):
            void_receipts(store, path.name)
        with suppress(FileNotFoundError):
            path.rename(store.root / f".trash.{uuid.uuid4().hex}")


def empty_trash(store: Store) -> None:
    for path in _trash(store):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
