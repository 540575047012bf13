"""The entry point of every Job, in a container or a subprocess."""

import argparse
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from mbt_stages import hardware
from mbt_stages.store import Store
from mbt_stages.team import POD_VARIABLE
from mbt_stages.tracking.sidecar import sidecar
from mbt_stages.volume import trouble
from mbt_stages.worker import Worker


def _end_with_parent() -> None:
    """Standard input is a pipe from the local runner, so it closes even if that is killed outright."""
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)


@contextmanager
def _copy_output_to(log: Path) -> Iterator[None]:
    """A pod's own log goes with the pod. This copy, children's output included, stays in the store."""
    tee = subprocess.Popen(["tee", "-a", str(log)], stdin=subprocess.PIPE)
    assert tee.stdin
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    for descriptor in originals:
        os.dup2(tee.stdin.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
        tee.stdin.close()
        try:
            tee.wait(2)
        except subprocess.TimeoutExpired:  # a lingering child still holds the pipe
            tee.kill()


def _run(store: Store, name: str, is_local: bool) -> bool:
    job, pod = store.job(name), int(os.environ.get(POD_VARIABLE, "0"))
    if job is None:
        sys.exit(f"{store.root} has no Job {name}. Every pod must mount the same volume: see `store.accessMode`.")
    log = nullcontext() if is_local else _copy_output_to(store.log(name, pod))
    with log, sidecar(store, job, pod) as last_call:
        if job.gpus and not hardware.visible_gpus():
            print("No GPU is visible, so this Job runs on the CPU.", flush=True)
        if not (finished := Worker(store, job, pod).run()) and not job.is_gang:
            last_call()
    sys.stdout.flush()
    return finished


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("job")
    parser.add_argument("--local", action="store_true", help="end when standard input closes")
    arguments = parser.parse_args()
    # Journals and checkpoints are safe at any moment. The status must not be 0, or the Job would be Complete.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if arguments.local:
        threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        status = 0 if _run(Store(arguments.store), arguments.job, arguments.local) else 1
    except Exception:
        if not (cause := trouble(arguments.store)):
            raise
        with suppress(OSError):  # a local log is in the store too
            print(cause, flush=True)
        status = 1
    os._exit(status)  # tearing down torch and vLLM would hold the GPUs for seconds more


if __name__ == "__main__":
    main()
