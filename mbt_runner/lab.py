"""All that a command may ask of a store. Locally it calls this; on a cluster the controller calls it on its behalf."""

import os
from collections.abc import Callable
from typing import Annotated

from pydantic import BaseModel, Field

from mbt_runner.capacity import Capacity
from mbt_runner.estimate import History, history_of
from mbt_runner.experiment import Experiment
from mbt_runner.pins import Pin, RepoKind, look_up
from mbt_runner.records import Records
from mbt_runner.report.examples import Example, examples
from mbt_runner.report.kept import fresh_report, kept_report
from mbt_runner.report.model import Report
from mbt_runner.spec.schema import Name
from mbt_runner.status import Status, status_of
from mbt_stages.errors import UserError, suggest
from mbt_stages.files import read_record, write_record
from mbt_stages.model import Sha256
from mbt_stages.settings import digest
from mbt_stages.store import Store, sha256

_LOG_BYTES = 64 * 1024


class LogPart(BaseModel):
    job: str
    text: str
    end: int


class Lab:
    def __init__(self, store: Store, find_capacity: Callable[[], Capacity]) -> None:
        self._store, self._find_capacity = store, find_capacity
        self._records = Records(store)

    def capacity(self) -> Capacity:
        return self._find_capacity()

    def pin(self, kind: RepoKind, repo: str, revision: str, update: bool, keep: bool) -> Pin:
        """A branch stays at the commit of its first use, until `update`."""
        path = self._store.root / "pins" / f"{digest(kind, repo, revision)}.json"
        if not update and (pinned := read_record(path, Pin)):
            return pinned
        pin = look_up(kind, repo, revision)
        if keep:
            write_record(path, pin)
        return pin

    def finished(self, keys: list[str]) -> list[str]:
        return sorted(self._store.finished().intersection(keys))

    def history(self) -> History:
        return history_of(filter(None, map(self._store.manifest, self._store.finished())))

    def missing_files(self, hashes: list[Sha256]) -> list[str]:
        return [sha for sha in hashes if not self._store.blob(sha).exists()]

    def upload(
        self, sha: Sha256, upload: Annotated[str, Field(pattern=r"^\w{1,32}$")], offset: int, data: bytes, last: bool
    ) -> None:
        """Takes one part of a file. The whole appears only if its hash is right."""
        blob = self._store.blob(sha)
        partial = blob.with_name(f".{sha}.{upload}")
        partial.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("ab") as file:
            file.truncate(offset)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if last:
            if sha256(partial) != sha:
                partial.unlink()
                raise UserError("A file changed while it was being copied to the store. Apply the spec again.")
            partial.replace(blob)

    def apply(self, experiment: Experiment) -> None:
        self._store.create()
        for key in self._store.failures().keys() & {step.key for step in experiment.wanted_steps()}:
            self._store.forget_failures(key)
        self._records.save(experiment)

    def names(self) -> list[str]:
        return self._records.names()

    def experiment(self, name: Name) -> Experiment:
        if experiment := self._records.get(name):
            return experiment
        others = f" {suggest(name, names)}" if (names := self.names()) else ""
        raise UserError(f"No experiment '{name}' has been applied here. Run `mbt-run apply` first.{others}")

    def status(self, name: Name) -> Status:
        return status_of(self._store, self.experiment(name), self._records.is_cancelled(name))

    def cancel(self, name: Name) -> None:
        self._records.cancel(self.experiment(name).name)

    def report(self, experiment: Experiment) -> Report:
        """Of whichever of its steps the store has, whoever ran them."""
        return fresh_report(self._store, experiment)

    def outcome(self, name: Name) -> Report:
        """The report of an experiment as it was applied."""
        return kept_report(self._store, self.experiment(name))

    def examples(self, name: Name) -> list[Example]:
        return examples(self._store, self.experiment(name))

    def logs(self, name: Name, step: str, read: dict[str, int]) -> list[LogPart]:
        """What is new in the logs of the Jobs that ran matching steps, oldest Job first. A long log gives its end."""
        steps = self.experiment(name).steps.values()
        keys = {found.key for found in steps if step.lower() in found.name.lower() or step == found.key}
        if not keys:
            raise UserError(f"No step of '{name}' matches '{step}'. {suggest(step, [found.name for found in steps])}")
        parts = []
        for job in self._store.jobs():
            log = self._store.log(job.name)
            if log.exists() and any(found.key in keys for found in job.steps):
                with log.open("rb") as file:
                    file.seek(read.get(job.name, max(log.stat().st_size - _LOG_BYTES, 0)))
                    if data := file.read(_LOG_BYTES):
                        parts.append(LogPart(job=job.name, text=data.decode(errors="replace"), end=file.tell()))
        return parts
