"""Commands on an experiment that has been applied: status, logs, cancel."""

import time
from typing import Annotated

from pydantic import TypeAdapter
from typer import Argument, Option

from mbt_runner.cli.console import print_columns, say
from mbt_runner.cli.options import Json, Options
from mbt_runner.cli.progress import STYLES, remark
from mbt_runner.status import Status

_HELP = "A spec's file, or an experiment's name."
Target = Annotated[str, Argument(metavar="SPEC", help=_HELP)]


def status(
    options: Options,
    spec: Annotated[str | None, Argument(metavar="[SPEC]", help=f"{_HELP} Default: all.")] = None,
    as_json: Json = False,
) -> None:
    """Show what runs, what waits and why, and what failed and why."""
    lab, name, _ = options.find(spec)
    statuses = [lab.status(found) for found in ([name] if name else lab.names())]
    if as_json:
        print(TypeAdapter(list[Status]).dump_json(statuses, indent=2).decode())
        return
    if not statuses:
        say("No experiment has been applied here.")
    elif statuses[0].fault:
        say(statuses[0].fault, "red")
    for found in statuses:
        left = [step for step in found.steps if step.state != "finished"]
        print(f"{found.name}: {found.state}, {len(found.steps) - len(left)} of {len(found.steps)} steps finished")
        # A step that only waits for another is no news, unless this experiment was asked for.
        if shown := [step for step in left if name or step.state in ("running", "failed") or step.stuck]:
            print_columns(((step.state, step.name, remark(step)) for step in shown), STYLES)


def logs(
    options: Options,
    spec: Target,
    step: Annotated[str, Argument(metavar="[STEP]", help="Any part of a step's name. Default: all.")] = "",
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
) -> None:
    """Print the logs of an experiment's Jobs. They outlive the pods."""
    lab, name, _ = options.find(spec)
    assert name
    read: dict[str, int] = {}
    last = None
    while True:
        going = follow and lab.status(name).state == "running"
        for part in lab.logs(name, step, read):
            if part.job != last:
                print(f"--- {part.job} ---")
            print(part.text, end="", flush=True)
            read[part.job], last = part.end, part.job
        if not going:
            break
        time.sleep(1)
    if not read:
        say("No Job has written a log for these steps yet.")


def cancel(options: Options, spec: Target) -> None:
    """Stop an experiment. Finished work is kept, and steps that others want go on."""
    lab, name, _ = options.find(spec)
    assert name
    lab.cancel(name)
    say(f"Cancelled {name}. `mbt-run apply` takes it up again.")
