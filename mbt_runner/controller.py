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
from mbt_runner.api import make_server
from mbt_runner.lab import Lab
from mbt_runner.manifests import enter_site
from mbt_runner.records import Records
from mbt_runner.runner import Runner
from mbt_runner.runtimes.kubernetes import KubernetesRuntime
from mbt_runner.tracker import tracking
from mbt_stages.store import Store

_ROUND_SECONDS, _LOOK_SECONDS = 1, 0.05
_HUNG_SECONDS = 600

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

    site = enter_site(arguments.site)
    store = Store(Path(site.store_path))
    jobs = Jobs(Cluster.from_inside(arguments.namespace), site.release)
    runtime, records = KubernetesRuntime(jobs, site), Records(store)
    runner, changed, started = Runner(store, runtime), threading.Event(), time.time()
    lab = Lab(store, lambda: runtime.capacity, site, lambda: runner.live, records)
    server = make_server(lab, is_healthy=lambda: time.time() - max(runner.live.time, started) < _HUNG_SECONDS)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    threading.Thread(target=jobs.watch, args=(changed.set,), daemon=True).start()
    threading.Thread(target=_watch_store, args=(store, changed.set), daemon=True).start()
    log.info("Running release %s with a budget of %d GPUs", site.release, runtime.capacity.budget)

    with tracking(store, records.all, log.warning):
        while True:
            changed.clear()
            fault = runner.live.fault
            try:
                runner.tick(records.active(records.names()))
            except Exception as error:
                log.exception("This round failed, and will be tried again")
                runner.report(runner.live.model_copy(update={"fault": f"The controller fails: {error}. See its log."}))
            if runner.live.fault not in ("", fault):
                log.warning(runner.live.fault)
            changed.wait(_ROUND_SECONDS)
