"""Runs applied experiments on this machine, until nothing is left to start."""

import fcntl
import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mbt_runner.capacity import Capacity
from mbt_runner.records import Records
from mbt_runner.runner import Runner
from mbt_runner.runtimes.local import LocalRuntime
from mbt_runner.tracker import tracking
from mbt_stages.engines import can_use_vllm
from mbt_stages.engines.api_keys import api_key
from mbt_stages.errors import UserError
from mbt_stages.store import Store
from mbt_stages.work import Step

_POLL_SECONDS, _SHOW_SECONDS = 0.2, 0.5
_LOCAL_EXTRA = ("torch", "transformers", "trl", "datasets", "llguidance", "openai", "mlflow")


def require(*modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"Running on this machine needs the `local` extra ({', '.join(missing)} not installed). "
            "Install mbt-runner again with it, as in `pip install '.[local]'`."
        )


def check_installed(steps: list[Step], capacity: Capacity, say: Callable[[str], None]) -> None:
    if steps:
        require(*_LOCAL_EXTRA)
    for endpoint in filter(None, (step.endpoint for step in steps)):
        api_key(endpoint)
    models = {step.model.engine: step.model for step in steps if step.model and step.gpus and step.kind != "pruning"}
    without_vllm = [engine for engine, model in models.items() if not can_use_vllm(model)]
    if None in without_vllm and capacity.gpu_pools:
        say("vLLM is not installed, so the GPUs will generate with transformers. The `gpu` extra installs it.")


@contextmanager
def alone_in(store: Store, say: Callable[[str], None]) -> Iterator[int]:
    """One run at a time owns a store's Jobs and the machine's GPUs. The lock ends with the last process that has it."""
    store.create()
    with (store.root / "runner.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Another run is using {store.root}. This one starts when that ends.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


def run(store: Store, names: list[str], say: Callable[[str], None], on_tick: Callable[[], None] = lambda: None) -> None:
    """The caller holds the store's lock."""
    records = Records(store)
    with tracking(store, lambda: records.active(names), say):
        runner = Runner(store, LocalRuntime(store))
        try:
            fault, shown = "", 0.0
            while runner.tick(records.active(names)):
                if fault != (fault := runner.live.fault) and fault:
                    say(fault)
                if time.monotonic() - shown > _SHOW_SECONDS:
                    on_tick()
                    shown = time.monotonic()
                time.sleep(_POLL_SECONDS)
        finally:
            runner.stop()


def detach(store: Store, names: list[str], lock: int) -> None:
    with (store.root / "runner.log").open("ab") as log:
        command = [sys.executable, "-Pum", __name__, str(store.root), *names]
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[lock], start_new_session=True
        )


if __name__ == "__main__":
    run(Store(Path(sys.argv[1])), sys.argv[2:], print)
