"""Arranges a result as tables, and says what goes under them. The terminal, Markdown and LaTeX all draw these."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from mbt_runner.report.metrics import HIGHER, LOWER, Metric
from mbt_runner.report.model import Estimate, Result, ResultRow

MISSING, TICK = "-", "\N{CHECK MARK}"
ARROWS = {HIGHER: "\N{UPWARDS ARROW}", LOWER: "\N{DOWNWARDS ARROW}"}
NOISE = "\N{DAGGER}"
_MOST_METRICS = 8


class Column(NamedTuple):
    above: str
    """The dataset or scale that it stands under, if any."""
    name: str
    metric: Metric

    @property
    def title(self) -> str:
        return f"{self.metric.title} {ARROWS.get(self.metric.better, '')}".strip()


class Entry(NamedTuple):
    """An estimate as text. The parts that it lacks are empty."""

    value: str = MISSING
    rank: int | None = None
    noise: str = ""
    spread: str = ""
    low: str = ""
    high: str = ""
    paper: str = ""

    @property
    def interval(self) -> str:
        return self.low and f"[{self.low}, {self.high}]"


class Line(NamedTuple):
    labels: list[str]
    entries: list[Entry]


@dataclass(frozen=True)
class Grid:
    headings: list[str]
    """Of the labels."""
    columns: list[Column]
    sections: list[list[Line]]

    @property
    def entries(self) -> list[Entry]:
        return [entry for section in self.sections for line in section for entry in line.entries]


def _entry(estimate: Estimate | None, metric: Metric, bare: bool) -> Entry:
    if estimate is None:
        return Entry()
    decimals = estimate.decimals(metric)

    def shown(number: float | None) -> str:
        return "" if number is None else f"{number:z.{decimals}f}"

    if bare:
        return Entry(shown(estimate.value), estimate.rank)
    rest = map(shown, (estimate.spread, estimate.low, estimate.high, estimate.paper))
    return Entry(shown(estimate.value), estimate.rank, NOISE * estimate.within_noise, *rest)


def _labels(result: Result, row: ResultRow, dataset: str | None, swept: list[str], grouped: bool) -> dict[str, str]:
    ticks = {"SFT": TICK * row.sft, "GRPO": TICK * row.grpo} if result.show_training else {}
    return {
        **({"Dataset": dataset} if dataset and len(result.datasets) > 1 else {}),
        **({"Scale": row.scale} if result.across != "scales" else {}),
        **({"Group": row.group or ""} if grouped else {}),
        "Method": row.stem,
        **{name: row.swept.get(name, "") for name in swept},
        **ticks,
    }


def _grid(result: Result, metrics: list[str], bare: bool) -> Grid:
    scales = list(dict.fromkeys(row.scale for row in result.shown))
    groups = list(dict.fromkeys(row.group for row in result.shown))
    swept = list(dict.fromkeys(name for row in result.shown for name in row.swept))
    above = {"datasets": result.datasets, "scales": scales, "metrics": [""]}[result.across]
    columns = [Column(name, metric, result.metric(metric)) for name in above for metric in metrics]
    lines: dict[tuple[tuple[str | None, ...], str], Line] = {}
    headings: list[str] = []
    down = result.across != "scales"
    rows = sorted(result.shown, key=lambda row: (down and scales.index(row.scale), groups.index(row.group)))
    for dataset in [None] if result.across == "datasets" else result.datasets:
        for row in rows:
            labels = _labels(result, row, dataset, swept, grouped=any(groups))
            headings, section = list(labels), (dataset, labels.get("Scale"), row.group)
            line = lines.setdefault((section, row.method), Line(list(labels.values()), [Entry()] * len(columns)))
            for place, column in enumerate(columns):
                if down or column.above == row.scale:
                    estimate = row.values[dataset or column.above].get(column.name)
                    line.entries[place] = _entry(estimate, column.metric, bare)
    sections = [[line for _, line in own] for _, own in groupby(lines.items(), key=lambda item: item[0][0])]
    return Grid(headings, columns, sections if len(sections) < len(lines) else [list(lines.values())])


def grids(result: Result, bare: bool = False) -> list[Grid]:
    """One table, or one for each family of metrics if there are many. `bare` leaves out all that the paper lacks."""
    metrics = [name for name in result.metrics if not (bare and name == "no_answer")] or result.metrics
    families: dict[str, list[str]] = {}
    for name in metrics:
        families.setdefault(result.metric(name).family if len(metrics) > _MOST_METRICS else "", []).append(name)
    return [_grid(result, own, bare) for own in families.values()]


def footnotes(result: Result, tables: list[Grid], ranks: str, intervals: str = "Brackets hold") -> list[str]:
    """A key to whatever marks the tables use, then the rows that were left out."""
    entries = [entry for table in tables for entry in table.entries]
    metrics = {column.name for table in tables for column in table.columns}
    sizes = ", ".join(f"{dataset} {result.questions.get(dataset, MISSING)}" for dataset in result.datasets)
    key = {
        f"Questions: {sizes}.": True,
        f"{ranks} among the rows of one scale{' and group' * any(row.group for row in result.shown)}.": any(
            entry.rank for entry in entries
        ),
        f"{NOISE} is within noise of the best, in a paired comparison.": any(entry.noise for entry in entries),
        f"{intervals} 95% bootstrap intervals over questions.": any(entry.low for entry in entries),
        "\N{PLUS-MINUS SIGN} is the standard deviation over seeds.": any(entry.spread for entry in entries),
        "Parentheses hold the paper's values.": any(entry.paper for entry in entries),
        "No answer is the percentage of outputs without one; they score 0.": "no_answer" in metrics,
        f"'{MISSING}' is not finished, or not defined.": any(entry.value == MISSING for entry in entries),
    }
    return [" ".join(text for text, applies in key.items() if applies), *(f"{note}." for note in result.notes)]
