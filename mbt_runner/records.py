"""The experiments in a store."""

import os
import re
import shutil
from pathlib import Path

from mbt_runner.experiment import Experiment
from mbt_stages.files import write_record
from mbt_stages.store import Store


class Records:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._root = store.root / "experiments"
        self._read: dict[str, tuple[tuple[int, int], Experiment]] = {}

    def names(self) -> list[str]:
        """Oldest first."""
        return [
            path.parent.name for path in sorted(self._root.glob("*/experiment.json"), key=lambda p: p.stat().st_mtime)
        ]

    def get(self, name: str) -> Experiment | None:
        path = self._root / name / "experiment.json"
        if not path.exists():
            return None
        stat = path.stat()
        version = (stat.st_ino, stat.st_mtime_ns)
        if name not in self._read or self._read[name][0] != version:
            self._read[name] = (version, Experiment.model_validate_json(path.read_bytes()))
        return self._read[name][1]

    def all(self) -> list[Experiment]:
        return [experiment for name in self.names() if (experiment := self.get(name))]

    def active(self, names: list[str]) -> list[Experiment]:
        """Those of the named experiments that are not cancelled."""
        return [experiment for name in names if not self.is_cancelled(name) and (experiment := self.get(name))]

    def save(self, experiment: Experiment) -> None:
        folder = self._root / experiment.name
        write_record(folder / "experiment.json", experiment)
        self._cancelled(experiment.name).unlink(missing_ok=True)
        # A step's own folder is named by its key. These links name it as this experiment does.
        shutil.rmtree(folder / "steps", ignore_errors=True)
        (folder / "steps").mkdir(exist_ok=True)
        links = {re.sub(r"[^\w=+-]+", ".", step.name)[:200]: key for key, step in experiment.steps.items()}
        for name, key in links.items():
            (folder / "steps" / name).symlink_to(os.path.relpath(self._store.step(key), folder / "steps"))

    def cancel(self, name: str) -> None:
        self._cancelled(name).touch()

    def is_cancelled(self, name: str) -> bool:
        return self._cancelled(name).exists()

    def _cancelled(self, name: str) -> Path:
        return self._root / name / "cancelled"
