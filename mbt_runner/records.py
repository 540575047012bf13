"""The experiments in a store, and who has applied each."""

import os
import re
import shutil
from contextlib import suppress

from mbt_runner.experiment import Experiment
from mbt_stages.errors import UserError
from mbt_stages.files import read_record, write_record
from mbt_stages.store import Store

_WANTED, _CANCELLED = "wanted-by", "cancelled-by"


class Records:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._root = store.root / "experiments"
        self._read: dict[str, tuple[tuple[int, int], Experiment]] = {}

    def names(self) -> list[str]:
        """Oldest first."""
        times = {path.name: stat.st_mtime for path in self._root.glob("*") if (stat := self._stat(path.name))}
        return sorted(times, key=times.__getitem__)

    def _stat(self, name: str) -> os.stat_result | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return (self._root / name / "experiment.json").stat()
        return None

    def get(self, name: str) -> Experiment | None:
        stat = self._stat(name)
        version, known = stat and (stat.st_ino, stat.st_mtime_ns), self._read.get(name)
        if known and known[0] == version:
            return known[1]
        if version and (experiment := read_record(self._root / name / "experiment.json", Experiment)):
            self._read[name] = (version, experiment)
            return experiment
        return None

    def all(self) -> list[Experiment]:
        return [experiment for name in self.names() if (experiment := self.get(name))]

    def active(self, names: list[str]) -> list[Experiment]:
        """Those of the named experiments that someone wants."""
        return [experiment for name in names if self.users(name) and (experiment := self.get(name))]

    def users(self, name: str, having_cancelled: bool = False) -> list[str]:
        """Each is an empty file, so that cancelling works in a full store."""
        return sorted(
            path.name for path in (self._root / name / (_CANCELLED if having_cancelled else _WANTED)).glob("*")
        )

    def _others(self, name: str, user: str) -> list[str]:
        return sorted({*self.users(name), *self.users(name, having_cancelled=True)} - {user})

    def save(self, experiment: Experiment, user: str, force: bool) -> None:
        """Those who apply the same steps under one name share the experiment."""
        name, before = experiment.name, self.get(experiment.name)
        folder = self._root / name
        if before and not before.has_the_steps_of(experiment):
            if (others := self._others(name, user)) and not force:
                raise UserError(
                    f"{', '.join(others)} applied another spec as '{name}'. Give yours its own name with "
                    "`--set name=...`, and shared steps still run once. `--force` replaces theirs."
                )
            for other in others:
                self._forget(name, other)
        for place in (_WANTED, _CANCELLED):
            (folder / place).mkdir(parents=True, exist_ok=True)
        write_record(folder / "experiment.json", experiment)
        (folder / _WANTED / user).touch()
        (folder / _CANCELLED / user).unlink(missing_ok=True)
        # A step's own folder is named by its key. These links name it as this experiment does.
        shutil.rmtree(folder / "steps", ignore_errors=True)
        (folder / "steps").mkdir(exist_ok=True)
        links = {re.sub(r"[^\w=+-]+", ".", s.name).lstrip(".")[:80] or key: key for key, s in experiment.steps.items()}
        for link, key in links.items():
            (folder / "steps" / link).symlink_to(os.path.relpath(self._store.step(key), folder / "steps"))

    def cancel(self, name: str, user: str, force: bool) -> list[str]:
        """Returns who still wants it."""
        for leaving in self.users(name):
            if force or leaving == user:
                (self._root / name / _WANTED / leaving).replace(self._root / name / _CANCELLED / leaving)
        return self.users(name)

    def delete(self, name: str, user: str, force: bool) -> list[str]:
        """Returns who still has it. With nobody, it is gone."""
        if not force and (others := self._others(name, user)):
            self._forget(name, user)
            return others
        (self._root / name / "experiment.json").unlink()
        shutil.rmtree(self._root / name)
        self._read.pop(name, None)
        return []

    def _forget(self, name: str, user: str) -> None:
        for place in (_WANTED, _CANCELLED):
            (self._root / name / place / user).unlink(missing_ok=True)
