"""A report as CSV, and as a folder with every format and figure."""

import csv
import io
from pathlib import Path

from mbt_runner.report.latex import as_document, as_latex
from mbt_runner.report.markdown import as_markdown
from mbt_runner.report.model import Report
from mbt_runner.report.panels import panels


def _as_text(label: str) -> str:
    """A spreadsheet would run a label that starts like a formula."""
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label


def _number(value: float | None) -> str:
    return "" if value is None else f"{round(value, 4):z.10g}"


def as_csv(report: Report) -> str:
    """A figure that stands in several tables has one line. Its spread over seeds has another, as `METRIC_sd`."""
    estimates = {
        (row.scale, _as_text(row.method), dataset, metric): estimate
        for result in report.results
        for row in result.rows
        for dataset, values in row.values.items()
        for metric, estimate in values.items()
    }
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["scale", "method", "dataset", "metric", "value", "low", "high", "n", "paper"])
    for (*where, metric), found in estimates.items():
        numbers = map(_number, (found.value, found.low, found.high, found.n, found.paper))
        writer.writerow([*where, metric, *numbers])
        if found.spread is not None:
            writer.writerow([*where, f"{metric}_sd", _number(found.spread), "", "", found.n, ""])
    return text.getvalue()


def write_folder(report: Report, folder: Path, bare: bool = False) -> list[Path]:
    """Returns the figures' files."""
    from mbt_runner.report.figures import draw

    texts, pages, figures = {"results.csv": as_csv(report)}, [], []
    for result in report.results:
        texts[f"tables/{result.name}.tex"] = as_latex(result, bare)
        pages.append(as_markdown(result, bare))
        if own := panels(result):
            files = [folder / f"figures/{result.name}.{suffix}" for suffix in ("pdf", "png")]
            files[0].parent.mkdir(parents=True, exist_ok=True)
            draw(own, files, bare)
            figures += files
            pages.append(f"![Figure](figures/{result.name}.png)\n")
    texts |= {"report.md": "\n".join(pages), "report.tex": as_document(report, [path.stem for path in figures])}
    (folder / "tables").mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    return figures
