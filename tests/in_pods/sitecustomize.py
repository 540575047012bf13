"""On the path of a test's pods. It holds a real Job at a chosen moment, so that a fault lands there.

`gates/STAGE` holds each process after as many reports of progress as the file says, `gates/checkpoint` in the
middle of writing one, and `gates/start` at once. A held process leaves a file in `held/`, and goes on when the gate
is removed.
"""

import os
import signal
import socket
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).parent


def pass_gate(name, count):
    gate = HERE / "gates" / name
    with suppress(FileNotFoundError):
        if count == int(gate.read_text()):
            (HERE / "held" / f"{socket.gethostname()}.{uuid.uuid4().hex}").touch()
            while gate.exists():
                time.sleep(0.05)


def install():
    from mbt_stages.attempt import Attempt

    progress, counts = Attempt.progress, {}

    def gated(attempt, *amounts):
        progress(attempt, *amounts)
        counts[attempt.step.key] = counts.get(attempt.step.key, 0) + 1
        if (HERE / "gates" / attempt.step.stage).exists():
            attempt.write_tally()
            pass_gate(attempt.step.stage, counts[attempt.step.key])

    def on_open(event, arguments):  # the weights and the optimiser are written by then
        if event == "open" and str(arguments[0]).endswith("trainer_state.json") and arguments[1] == "w":
            pass_gate("checkpoint", 1)

    Attempt.progress = gated
    if (HERE / "gates" / "checkpoint").exists():
        sys.addaudithook(on_open)
    if "RANK" in os.environ:
        from sharding import shard_on_the_cpu

        shard_on_the_cpu(setattr)


if "JOB_COMPLETION_INDEX" in os.environ and (sys.orig_argv[1].endswith("mbt-stage") or "RANK" in os.environ):
    install()
    signal.signal(signal.SIGTERM, lambda *_: os._exit(143))  # as the Job's own handler will, a moment later
    pass_gate("start", 1)
