"""Commands on an experiment that has been applied: status, logs, cancel, delete."""

import time
from typing import Annotated

from pydantic import TypeAdapter
from typer import Argument, Option

from mbt_runner.cli.console import print_columns, say
from mbt_runner.cli.options import Json, Options
from mbt_runner.cli.progress import STYLES, duration, remark
from mbt_runner.status import Status

_HELP = "A spec's file, or an experiment's name."
Target = Annotated[str, Argument(metavar="SPEC", help=_HELP)]
Force = Annotated[bool, Option("--force", help="For everyone who has applied it, not only for you.")]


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
        facts = [found.state, f"{len(found.steps) - len(left)} of {len(found.steps)} steps finished"]
        facts += [f"{found.gpu_hours:,.2f} GPU-hours used"]
        facts += [f"about {duration(found.seconds_left)} left"] if found.seconds_left else []
        print(f"{found.name}: {', '.join(facts)}" + (f" ({', '.join(found.users)})" if found.users else ""))
        # A step that only waits for another is no news, unless this experiment was asked for.
        shown = [step for step in left if name or step.state in ("running", "failed") or step.stuck]
        if found.state == "running" and not shown:
            shown = left[:1]
        if shown:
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
            if part.source != last:
                print(f"--- {part.source} ---")
            print(part.text, end="", flush=True)
            read[part.source], last = part.end, part.source
        if not going:
            break
        time.sleep(1)
    if not read:
        say("No Job has written a log for these steps yet.")


def cancel(options: Options, spec: Target, force: Force = False) -> None:
    """Stop an experiment. Finished work is kept, and steps that others want go on."""
    options.refuse("cancel", "only", "skip")
    lab, name, _ = options.find(spec)
    assert name
    if others := lab.cancel(name, options.user(), force):
        say(f"{name} goes on for {', '.join(others)}. `--force` stops it for them too.", "yellow")
    else:
        say(f"Cancelled {name}. `mbt-run apply` takes it up again.")


def delete(options: Options, spec: Target, force: Force = False) -> None:
    """Stop an experiment and forget it. Its steps stay in the store until `gc`."""
    options.refuse("delete", "only", "skip")
    lab, name, _ = options.find(spec)
    assert name
    if others := lab.delete(name, options.user(), force):
        say(f"{name} stays for {', '.join(others)}. `--force` deletes it for them too.", "yellow")
    else:
        say(f"Deleted {name}. `mbt-run gc {options.place()}` frees what no other experiment needs.")
