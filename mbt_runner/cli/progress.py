"""Shows a run as it goes: a line for each step that ends and, on a terminal, bars for those under way."""

import time
from collections.abc import Set
from datetime import timedelta
from typing import Self

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mbt_runner.cli.console import err, say
from mbt_runner.status import STARTING, Status, StepStatus

STYLES = {"finished": "green", "running": "cyan", "failed": "red", "blocked": "red", "waiting": "dim"}


def duration(seconds: float) -> str:
    unit, size = ("days", 86400) if seconds > 172800 else ("h", 3600) if seconds > 5400 else ("min", 60)
    return f"{seconds / size:.{int(unit != 'min')}f} {unit}" if seconds >= 90 else f"{seconds:.0f} s"


def remark(step: StepStatus) -> str:
    left = "" if step.seconds_left is None else f", {duration(step.seconds_left)} left"
    return f"{step.done}/{step.total}{left}  {step.detail}".strip() if step.total else step.detail


class ProgressView:
    def __init__(self, reused: Set[str]) -> None:
        self._told: set[tuple[str, str]] = {(key, "finished") for key in reused}
        self._started = time.monotonic()
        self._live = Live(console=err, transient=True, refresh_per_second=4, redirect_stdout=False)

    def __enter__(self) -> Self:
        if err.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, statuses: list[Status]) -> None:
        steps = list({step.key: step for status in statuses for step in status.steps}.values())
        clock = timedelta(seconds=int(time.monotonic() - self._started))
        if (fault := statuses[0].fault) and ("", fault) not in self._told:
            self._told.add(("", fault))
            say(fault, "red")
        for step in steps:
            news: str | None = step.state if step.state in ("finished", "failed") else None
            if step.state == "running" and not err.is_terminal:
                news = "running"
            if step.stuck:
                news = "held up"
            found = f": {step.detail}" if step.stuck else f" {step.detail}".rstrip() * (step.state == "finished")
            if news and (told := (step.key, found if step.stuck else news)) not in self._told:
                self._told.add(told)
                say(f"{clock}  {news:8}  {step.name}{found}", "yellow" if step.stuck else STYLES[step.state])
        grid = Table.grid(padding=(0, 2))
        for step in steps:
            if step.state == "running" or step.detail == STARTING:
                bar = ProgressBar(total=step.total or None, completed=step.done, width=24)
                grid.add_row(Text(step.name), bar, Text(remark(step)))
        done = sum(step.state == "finished" for step in steps)
        grid.add_row(
            Text("all steps", "bold"), ProgressBar(len(steps), done, width=24), f"{done}/{len(steps)}  {clock}"
        )
        self._live.update(grid)
