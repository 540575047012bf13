"""`helm test`: from a pod of its own, tries the store, the controller and MLflow."""

import sys
import time
from pathlib import Path

from mbt_runner.live import read_live
from mbt_runner.manifests import enter_site
from mbt_stages.store import Store
from mbt_stages.volume import trouble

_WAIT_SECONDS = 20


def _controller(store: Store) -> str:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not (live := read_live(store)).time and time.monotonic() < deadline:
        time.sleep(1)
    return live.fault if live.time else "It has not written to this volume lately. See its pod, and `store.accessMode`."


def _mlflow(store: Store) -> str:
    from mbt_stages.tracking.runs import Runs

    try:
        Runs(store).client.search_experiments(max_results=1)
    except Exception as error:
        return f"{error} Check the chart's `mlflow` values."
    return ""


def main() -> None:
    store = Store(Path(enter_site(Path(sys.argv[1])).store_path))
    faults = {"Store": trouble(store.root), "Controller": _controller(store), "MLflow": _mlflow(store)}
    for part, fault in faults.items():
        print(f"{part}: {fault or 'ok'}")
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main()
