"""Writes MLflow runs in a way that is safe to repeat."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run, RunTag

from mbt_stages.files import scratch_beside
from mbt_stages.store import Store, rename_first_wins
from mbt_stages.tracking import ARTIFACTS_VARIABLE, SERVER_VARIABLE
from mbt_stages.tracking.receipts import artifact_root, times_voided


def local_database(store: Store) -> str:
    """The URI of the store's SQLite database. It is made aside and linked in: its migration cannot be shared."""
    database = store.root / "mlflow" / "mlflow.db"
    if not database.exists():
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        scratch = scratch_beside(database)
        SqlAlchemyStore(f"sqlite:///{scratch}", artifact_root(store).as_uri()).engine.dispose()
        with suppress(FileExistsError):
            database.hardlink_to(scratch)
        scratch.unlink()
    return f"sqlite:///{database}"


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value


def _legal(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


class Runs:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._server = os.environ.get(SERVER_VARIABLE)
        self.client = MlflowClient(self._server or local_database(store))
        self.artifacts, self.voided = os.environ.get(ARTIFACTS_VARIABLE, "link"), times_voided(store)
        if self._server and self.artifacts == "link":  # the chart's own, which no proxy can reach
            direct = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")).split(",")
            os.environ["no_proxy"] = ",".join(filter(None, dict.fromkeys([*direct, urlparse(self._server).hostname])))

    def open(self, experiment: str, identity: str, name: str, params: Mapping[str, Any]) -> Run:
        """The run with this identity. It is made anew if it is missing or was deleted."""
        experiment_id, identity = self._experiment(experiment), f"{identity}.{self._store.identity()}"
        found = self.client.search_runs([experiment_id], f"tags.`mbt.id` = '{identity}'", max_results=1)
        run: Run = (
            found[0] if found else self.client.create_run(experiment_id, tags={"mbt.id": identity}, run_name=name)
        )
        # MLflow refuses to change a param, and an unkeyed setting may differ between attempts.
        values = {_legal(key): str(value)[:6000] for key, value in flatten(params)}
        new = [Param(key, value) for key, value in values.items() if key not in run.data.params]
        self.client.log_batch(run.info.run_id, params=new)
        return run

    def log(self, run: Run, points: Iterable[Mapping[str, Any]], tags: Mapping[str, Any]) -> None:
        """Points carry their own time, so MLflow drops one that it has had before."""
        metrics = [
            Metric(_legal(name), value, int(point["time"] * 1000), point["step"])
            for point in points
            for name, value in point["values"].items()
        ]
        labels = [RunTag(_legal(name), str(value)) for name, value in flatten(tags)]
        self.client.log_batch(run.info.run_id, metrics=metrics, tags=labels)

    def attach(self, run: Run, source: Path, is_small: bool = False) -> None:
        """Makes a file or folder of the store an artifact, as far as the server allows."""
        if not source.exists():
            return
        if self.artifacts == "link":
            self._link(run, source)
        elif self.artifacts == "upload" or is_small:
            self.client.log_artifact(run.info.run_id, str(source))

    def _link(self, run: Run, source: Path) -> None:
        """No upload, and no second copy."""
        location = urlparse(run.info.artifact_uri)
        path = url2pathname(location.path)
        folder = artifact_root(self._store) / path.lstrip("/") if self._server else Path(path)
        target = folder / source.name
        if target.exists():
            return
        scratch = scratch_beside(target)
        if source.is_dir():
            shutil.copytree(source, scratch, copy_function=os.link)
        else:
            scratch.hardlink_to(source)
        rename_first_wins(scratch, target)

    def _experiment(self, name: str) -> str:
        if (experiment := self.client.get_experiment_by_name(name)) is None:
            location = None if self._server else (artifact_root(self._store) / name).as_uri()
            try:
                return self.client.create_experiment(name, location)
            except MlflowException:  # another Job may have got there first
                if (experiment := self.client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage == "deleted":  # it keeps its name, so no other can be made
            self.client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)
