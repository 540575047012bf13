"""Lays a report out as a terminal table or as CSV."""

import csv
import io

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mbt_runner.report.metrics import METRICS
from mbt_runner.report.results import Report, ReportRow

_MISSING = "-"


def _shown(row: ReportRow, dataset: str, metric: str) -> str:
    found = row.values[dataset].get(metric)
    if found is None:
        return _MISSING
    decimals = METRICS[metric].decimals
    if metric == "degen" and found.value % 1:  # a mean over seeds
        decimals = 1
    return f"{found.value:z.{decimals}f}"


def _table(report: Report, datasets: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("Scale")
    table.add_column("Method")
    columns = [(dataset, metric) for dataset in datasets for metric in report.metrics]
    for dataset, metric in columns:
        above = f"  {dataset}" if metric == report.metrics[0] else ""
        table.add_column(Text(f"{above}\n{METRICS[metric].title}"), justify="right")
    for index, row in enumerate(report.rows):
        if index and row.scale != report.rows[index - 1].scale:
            table.add_section()
        table.add_row(Text(row.scale), Text(row.method), *(_shown(row, *column) for column in columns))
    return table


def _footnotes(report: Report) -> list[str]:
    sizes = {d: max((v.n for row in report.rows for v in row.values[d].values()), default=0) for d in report.datasets}
    notes = ["Questions: " + ", ".join(f"{dataset} {size or _MISSING}" for dataset, size in sizes.items()) + "."]
    notes[0] += " No answer is the percentage of outputs without one; they score 0."
    missing = {m for row in report.rows for values in row.values.values() for m in report.metrics if m not in values}
    if missing:
        undefined = ", or an AES where base scores 0" if any(METRICS[name].against_base for name in missing) else ""
        notes.append(f"'{_MISSING}' is not finished{undefined}.")
    return notes + [f"{note}." for note in dict.fromkeys(note for row in report.rows for note in row.notes)]


def print_table(report: Report, console: Console) -> None:
    """Datasets stand side by side as in the paper, or one under another in a narrow terminal. No figure is cut."""
    roomy = console.options.update_width(10_000)
    tables = [_table(report, report.datasets)]
    if console.is_terminal and console.measure(tables[0], options=roomy).maximum > console.width:
        tables = [_table(report, [dataset]) for dataset in report.datasets]
    console.print(Text(report.name, style="bold"))
    for table in tables:
        table.width = console.measure(table, options=roomy).maximum
        console.print(table, "", crop=False)
    for note in _footnotes(report):
        console.print(Text(note, style="dim"), soft_wrap=True)


def _as_text(label: str) -> str:
    """A spreadsheet would run a label that starts like a formula."""
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label


def as_csv(report: Report) -> str:
    text = io.StringIO()
    fields = ["scale", "method", "dataset", "metric", "value", "low", "high", "n", "paper"]
    writer = csv.DictWriter(text, fields, lineterminator="\n")
    writer.writeheader()
    for row in report.rows:
        for dataset, values in row.values.items():
            for metric, (value, n) in values.items():
                names = {"scale": row.scale, "method": _as_text(row.method), "dataset": dataset, "metric": metric}
                writer.writerow({**names, "value": f"{round(value, 4):z.10g}", "n": n})
    return text.getvalue()
