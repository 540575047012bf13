"""The store: a folder that holds every finished step, and the state of unfinished ones."""

import errno
import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from mbt_stages.errors import UserError
from mbt_stages.files import Row, read_parquet, read_record, scratch_beside, write_record
from mbt_stages.progress import Failure, Progress, Tally
from mbt_stages.settings import digest
from mbt_stages.work import FORMAT, Job, Manifest

MANIFEST, ROWS, METRICS, SAMPLES, CHECKPOINT = "manifest.json", "rows.parquet", "metrics.jsonl", "samples.md", "model"

_OPEN = "open"
LATE_SECONDS = 90
"""How long a shared file system may take to show one node what another has published."""


class _Header(BaseModel):
    format: int
    id: str = ""


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def rename_first_wins(source: Path, target: Path) -> None:
    """Moves a folder into place, or drops it if another has got there first."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise
        shutil.rmtree(source)


class Store:
    def __init__(self, root: Path) -> None:
        """Opens a store, which need not exist yet. Nothing is written."""
        self.root = root.resolve()
        header = read_record(self.root / "store.json", _Header)
        if header and header.format != FORMAT:
            raise UserError(
                f"The store {self.root} has format {header.format}, and this version reads format {FORMAT}. "
                "Upgrade mbt-runner."
            )

    def create(self) -> None:
        if not (self.root / "store.json").exists():
            write_record(self.root / "store.json", _Header(format=FORMAT, id=uuid.uuid4().hex))

    def identity(self) -> str:
        """Tells its runs from those of another store, on an MLflow server that both use."""
        header = read_record(self.root / "store.json", _Header)
        return header.id if header else ""

    # Finished steps

    def step(self, key: str) -> Path:
        return self.root / "steps" / key

    def finished(self) -> set[str]:
        """A step's folder arrives by one rename, with its manifest in it."""
        return {path.name for path in (self.root / "steps").glob("*")}

    def last_published(self) -> int:
        """Changes whenever a step finishes, and is cheap to ask."""
        steps = self.root / "steps"
        return steps.stat().st_mtime_ns if steps.exists() else 0

    def manifest(self, key: str) -> Manifest | None:
        return read_record(self.step(key) / MANIFEST, Manifest)

    def await_steps(self, keys: list[str]) -> None:
        """For steps that are known to be finished."""
        deadline = time.monotonic() + LATE_SECONDS
        while not all((self.step(key) / MANIFEST).exists() for key in keys) and time.monotonic() < deadline:
            time.sleep(1)

    def rows(self, key: str, columns: list[str] | None = None) -> Iterator[Row]:
        return read_parquet(self.step(key) / ROWS, columns)

    def publish(self, output: Path, manifest: Manifest) -> None:
        write_record(output / MANIFEST, manifest)
        for path in output.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        rename_first_wins(output, self.step(manifest.step.key))
        shutil.rmtree(self.attempts(manifest.step.key), ignore_errors=True)

    # Unfinished steps

    def attempts(self, key: str) -> Path:
        return self.root / "attempts" / key

    def tallies(self, key: str) -> list[Tally]:
        """Oldest attempt first. Those of a step that is being published may be gone."""
        with suppress(FileNotFoundError):
            paths = sorted(self.attempts(key).glob("*/tally-*.json"))
            return [tally for path in paths if (tally := read_record(path, Tally))]
        return []

    def record_failure(self, key: str, job: str, failure: Failure, replace: bool = True) -> None:
        write_record(self.root / "failures" / key / f"{job}.json", failure, replace)

    def failures(self) -> dict[str, dict[str, Failure]]:
        """By step key, then by Job name."""
        found: dict[str, dict[str, Failure]] = {}
        for path in sorted((self.root / "failures").glob("*/*.json")):
            if failure := read_record(path, Failure):
                found.setdefault(path.parent.name, {})[path.stem] = failure
        return found

    def forget_failures(self, key: str) -> None:
        shutil.rmtree(self.root / "failures" / key, ignore_errors=True)

    # Jobs

    def job_folder(self, name: str) -> Path:
        return self.root / "jobs" / name

    def job(self, name: str) -> Job | None:
        return read_record(self.job_folder(name) / "job.json", Job)

    def jobs(self) -> list[Job]:
        """Every Job there has been, oldest first."""
        found = (self.job(path.name) for path in (self.root / "jobs").glob("*"))
        return sorted(filter(None, found), key=lambda job: job.created)

    def add_job(self, job: Job) -> None:
        self.job_folder(job.name).mkdir(parents=True, exist_ok=True)
        (self.job_folder(job.name) / _OPEN).touch()
        write_record(self.job_folder(job.name) / "job.json", job)

    def close_job(self, name: str) -> None:
        """It removes a file, so a full store can do it."""
        (self.job_folder(name) / _OPEN).unlink(missing_ok=True)

    def open_jobs(self) -> set[str]:
        return {path.parent.name for path in (self.root / "jobs").glob(f"*/{_OPEN}")}

    def is_spent(self, name: str) -> bool:
        """Whether a Job of this name has been closed."""
        return self.job_folder(name).exists() and not (self.job_folder(name) / _OPEN).exists()

    def log(self, job: str, pod: int = 0) -> Path:
        """Each pod has its own, since appends from several nodes would overwrite each other on NFS."""
        return self.job_folder(job) / f"log-{pod}.txt"

    def progress(self, job: str, pod: int = 0) -> Progress | None:
        return read_record(self.job_folder(job) / f"progress-{pod}.json", Progress)

    def set_progress(self, job: str, progress: Progress, pod: int = 0) -> None:
        write_record(self.job_folder(job) / f"progress-{pod}.json", progress)

    # Copies of the user's files, by content

    def blob(self, sha: str) -> Path:
        return self.root / "blobs" / sha

    def add_to_blob(self, sha: str, upload: str, offset: int, data: bytes, last: bool) -> None:
        """Takes one part of a file. The whole appears only if its hash is right."""
        partial = self.blob(f".{sha}.{upload}")
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("ab") as file:
                file.truncate(offset)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if last and sha256(partial) != sha:
                raise UserError("A file changed while it was being copied to the store. Apply the spec again.")
        except (OSError, UserError):
            partial.unlink(missing_ok=True)
            raise
        if last:
            partial.replace(self.blob(sha))

    def folder_of(self, files: dict[str, str]) -> Path:
        """A folder in which blobs have their names again."""
        folder = self.root / "folders" / digest(files)
        if not folder.exists():
            scratch = scratch_beside(folder)
            scratch.mkdir()
            for name, sha in files.items():
                (scratch / name).hardlink_to(self.blob(sha))
            rename_first_wins(scratch, folder)
        return folder
