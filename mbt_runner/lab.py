"""All that a command may ask of a store. Locally it calls this; on a cluster the controller calls it on its behalf."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from mbt_k8s.site import Site
from mbt_runner.admission import admit
from mbt_runner.capacity import Capacity
from mbt_runner.estimate import History, history_of
from mbt_runner.experiment import Experiment, Name
from mbt_runner.garbage import Garbage, empty_trash, find_garbage, set_aside
from mbt_runner.live import Live, read_live
from mbt_runner.logs import LogPart, new_logs
from mbt_runner.pins import Pin, RepoKind, look_up, pin_name
from mbt_runner.ready import by_key, downstream, given_up
from mbt_runner.records import Records
from mbt_runner.report.examples import Example, examples
from mbt_runner.report.kept import fresh_report, kept_report
from mbt_runner.report.model import Report
from mbt_runner.status import Status, status_of
from mbt_stages.errors import UserError, suggest
from mbt_stages.files import read_record, write_record
from mbt_stages.model import Key, Repo, Sha256
from mbt_stages.settings import digest
from mbt_stages.store import CHECKPOINT, Store
from mbt_stages.volume import trouble

User = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.@:+-]{0,199}$")]
"""As the command names its caller. That keeps colleagues from accidents, and proves nothing."""
StepFile = Annotated[str, Field(pattern=rf"^({CHECKPOINT}/)?\w[^/\x00]*$")]
_PART_BYTES = 2**24


class Part(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    data: bytes


class Lab:
    def __init__(
        self,
        store: Store,
        find_capacity: Callable[[], Capacity],
        site: Site | None = None,
        find_live: Callable[[], Live] | None = None,
        records: Records | None = None,
    ) -> None:
        """The controller passes what it has in memory: a full store cannot take the record of its last round."""
        self._store, self._find_capacity, self._site = store, cache(find_capacity), site
        self._find_live, self._records = find_live or partial(read_live, store), records or Records(store)
        self._history = History()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """For changes to what is applied. A lock on a folder holds on this machine, and only one makes them."""
        self._store.root.mkdir(parents=True, exist_ok=True)
        folder = os.open(self._store.root, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def capacity(self) -> Capacity:
        return self._find_capacity()

    def site(self) -> Site | None:
        return self._site

    def trouble(self) -> str:
        return trouble(self._store.root)

    def pin(self, kind: RepoKind, repo: Repo, revision: str, update: bool, keep: bool, names: list[Name]) -> Pin:
        """A branch stays at the commit of its first use, until `update`. An applied experiment keeps the one it has."""
        for experiment in filter(None, map(self._records.get, [] if update else names)):
            if own := experiment.pins.get(pin_name(kind, repo, revision)):
                return own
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
        finished, known = self._store.finished(), self._history
        if known.rows.keys() - finished:  # after `gc`
            known = History()
        if new := finished - known.rows.keys():
            known = history_of(filter(None, map(self._store.manifest, new)), known)
        self._history = known
        return known

    def missing_files(self, hashes: list[Sha256]) -> list[str]:
        return [sha for sha in hashes if not self._store.blob(sha).exists()]

    def upload(
        self, sha: Sha256, upload: Annotated[str, Field(pattern=r"^\w{1,32}$")], offset: int, data: bytes, last: bool
    ) -> None:
        self._store.add_to_blob(sha, upload, offset, data, last)

    def apply(self, experiment: Experiment, user: User, force: bool) -> list[str]:
        """Returns the names of the steps under way that it stops, since no experiment wants them now."""
        store = self._store
        with self._alone():
            live, finished, failures = self._find_live(), store.finished(), store.failures()
            others = self._records.active([name for name in live.experiments if name != experiment.name])
            theirs = by_key(other.wanted_steps() for other in others)
            ended = finished | downstream(theirs.values(), given_up(failures).keys() - finished)
            to_come = [step for key, step in theirs.items() if key not in ended]
            admit(store, experiment, self._site, to_come, self.capacity().budget)
            store.create()
            self._records.save(experiment, user, force)
            wanted = {step.key for step in experiment.wanted_steps()}
            for key in failures.keys() & wanted:
                store.forget_failures(key)
        kept, jobs = finished | wanted | theirs.keys(), filter(None, map(store.job, live.jobs))
        return [step.name for job in jobs for step in job.steps if step.gpus and step.key not in kept]

    def names(self) -> list[str]:
        return self._records.names()

    def experiment(self, name: Name) -> Experiment:
        if experiment := self._records.get(name):
            return experiment
        others = f" {suggest(name, names)}" if (names := self.names()) else ""
        raise UserError(f"No experiment '{name}' has been applied here. Run `mbt-run apply` first.{others}")

    def status(self, name: Name) -> Status:
        experiment, users = self.experiment(name), self._records.users(name)
        return status_of(self._store, experiment, users, self._find_live(), self.capacity(), self.history)

    def cancel(self, name: Name, user: User, force: bool) -> list[str]:
        """Returns the users for whom it goes on."""
        with self._alone():
            return self._records.cancel(self.experiment(name).name, user, force)

    def delete(self, name: Name, user: User, force: bool) -> list[str]:
        """Returns the users for whom it stays."""
        with self._alone():
            return self._records.delete(self.experiment(name).name, user, force)

    def gc(self, remove: bool) -> list[Garbage]:
        if not self._store.identity():
            raise UserError(f"{self._store.root} is not a store. Name one with --store.")
        with self._alone():
            found = find_garbage(self._store, self._records.all(), self._find_live().jobs.keys())
            if remove:
                set_aside(self._store, (self._store.root / garbage.path for garbage in found))
        if remove:
            empty_trash(self._store)
        return found

    def report(self, experiment: Experiment) -> Report:
        """Of whichever of its steps the store has, whoever ran them."""
        return fresh_report(self._store, experiment)

    def page(self, experiment: Experiment, bare: bool) -> str:
        """The same, as HTML with traces."""
        from mbt_runner.report.html import as_html

        return as_html(self._store, experiment, bare)

    def model_files(self, key: Key) -> list[str]:
        return sorted(path.name for path in (self._store.step(key) / CHECKPOINT).iterdir())

    def read(self, key: Key, name: StepFile, offset: int) -> Part:
        """The next part of a finished step's file, and nothing at its end."""
        if not (path := (self._store.step(key) / name).resolve()).is_relative_to(self._store.root):
            raise UserError(f"{name} of {key} is not in the store.")
        with path.open("rb") as file:
            file.seek(offset)
            return Part(data=file.read(_PART_BYTES))

    def outcome(self, name: Name) -> Report:
        """The report of an experiment as it was applied."""
        return kept_report(self._store, self.experiment(name))

    def examples(self, name: Name) -> list[Example]:
        return examples(self._store, self.experiment(name))

    def logs(self, name: Name, step: str, read: dict[str, int]) -> list[LogPart]:
        return new_logs(self._store, self.experiment(name), step, read)
