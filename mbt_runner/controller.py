"""The chart's controller: runs the scheduler over every applied experiment, and answers the command line."""

import argparse
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mbt_k8s.connection import Cluster
from mbt_k8s.jobs import Jobs
from mbt_k8s.site import Site
from mbt_runner.api import make_server
from mbt_runner.lab import Lab
from mbt_runner.records import Records
from mbt_runner.runner import Runner
from mbt_runner.runtimes.kubernetes import KubernetesRuntime
from mbt_runner.tracker import tracking
from mbt_stages.store import Store

_ROUND_SECONDS, _LOOK_SECONDS = 1, 0.05

log = logging.getLogger("controller")


def _watch_store(store: Store, on_change: Callable[[], None]) -> None:
    """A step is published a second or more before its pod is seen to end, but a file system sends no events."""
    seen = 0
    while True:
        with suppress(OSError):
            if seen != (seen := store.last_published()):
                on_change()
        time.sleep(_LOOK_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path, help="the site's settings, as JSON")
    parser.add_argument("--namespace", required=True)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # process 1 has no default handler

    site = Site.model_validate_json(arguments.site.read_bytes())
    store = Store(Path(site.store_path))
    store.create()
    jobs = Jobs(Cluster.from_inside(arguments.namespace), site.release)
    runtime, records = KubernetesRuntime(jobs, site), Records(store)
    runner, changed = Runner(store, runtime), threading.Event()
    threading.Thread(target=make_server(Lab(store, lambda: runtime.capacity)).serve_forever, daemon=True).start()
    threading.Thread(target=jobs.watch, args=(changed.set,), daemon=True).start()
    threading.Thread(target=_watch_store, args=(store, changed.set), daemon=True).start()
    log.info("Running release %s with a budget of %d GPUs", site.release, site.gpu.budget)

    with tracking(store, records.all, log.warning):
        while True:
            changed.clear()
            try:
                runner.tick(records.active(records.names()))
            except Exception as error:  # the API server or the volume may be back in a moment
                log.exception("This round failed, and will be tried again")
                with suppress(OSError):
                    runner.report_fault(f"The controller cannot go on, and keeps trying: {error}")
            changed.wait(_ROUND_SECONDS)
