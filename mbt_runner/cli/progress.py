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


def remark(step: StepStatus) -> str:
    return f"{step.done}/{step.total}" if step.total else step.detail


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
                news = f"waiting ({step.detail})"
            if news and (step.key, news) not in self._told:
                self._told.add((step.key, news))
                found = f" {step.detail}" if step.state == "finished" and step.detail else ""
                say(f"{clock}  {news:8}  {step.name}{found}", STYLES[step.state])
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
