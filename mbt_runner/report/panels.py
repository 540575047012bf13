"""Which of the paper's figures a result's metrics allow, as plain data."""

from dataclasses import dataclass
from itertools import product

from mbt_runner.report.metrics import METRICS
from mbt_runner.report.model import Estimate, Result


@dataclass(frozen=True)
class Bars:
    """Figures A2 and A4: one metric, by scale and method."""

    title: str
    label: str
    values: dict[tuple[str, str], Estimate]


@dataclass(frozen=True)
class Plane:
    """Figure A3: one metric of each method against another."""

    title: str
    x: str
    y: str
    values: dict[str, tuple[Estimate, Estimate]]
    of_shares: bool = False


@dataclass(frozen=True)
class Curves:
    """A value over the updates of each method's training."""

    title: str
    label: str
    values: dict[str, dict[int, float]]


@dataclass(frozen=True)
class Errors:
    """Figure 1: the share of wrong answers whose reasoning had the right one."""

    title: str
    values: dict[str, Estimate]


Panel = Bars | Plane | Curves | Errors


def panels(result: Result) -> list[Panel]:
    """Those that have something to show."""
    rows, found = result.shown, list[Panel]()
    scales = list(dict.fromkeys(row.scale for row in rows))
    is_one_method = len({row.method for row in rows}) == 1
    for dataset in result.datasets:
        errors = {
            row.scale if is_one_method else f"{row.scale} {row.method}": estimate
            for row in rows
            if (estimate := row.values[dataset].get("included_incorrect"))
        }
        found.append(Errors(dataset, errors))
    # Of two forms of one metric, the paper's is drawn.
    is_length_aware = {"arrival_la", "redundancy_la"} <= set(result.metrics)
    x, y = (name + "_la" * is_length_aware for name in ("arrival", "redundancy"))
    for dataset, scale in product(result.datasets, scales):
        own = {row.method: row.values[dataset] for row in rows if row.scale == scale}
        points = {method: (values[x], values[y]) for method, values in own.items() if {x, y} <= values.keys()}
        kind = ", length-aware" * is_length_aware
        axes = f"Arrival{kind} (lower is earlier)", f"Redundancy{kind}"
        found.append(Plane(f"{dataset}, {scale}", *axes, points, of_shares=True))
    mqi = "mqi" if "mqi" in result.metrics else "mqi_per_sample"
    for metric, dataset in product(("aes_em", "aes_f1", "aes_llm", mqi), result.datasets):
        bars = {(row.scale, row.method): estimate for row in rows if (estimate := row.values[dataset].get(metric))}
        found.append(Bars(dataset, METRICS[metric].title, bars))
    return [panel for panel in found if panel.values]
