"""A report as one HTML file that needs no network."""

import base64
import hashlib
import io
from collections.abc import Iterator
from functools import partial
from importlib import resources
from itertools import compress

from jinja2 import Environment, PackageLoader, StrictUndefined

from mbt_runner.experiment import Experiment
from mbt_runner.ready import given_up
from mbt_runner.report.figures import draw
from mbt_runner.report.grid import Grid, Line, footnotes, grids
from mbt_runner.report.html.browser import Browser
from mbt_runner.report.html.rewrites import rewrites
from mbt_runner.report.html.runs import MOST_ROWS, costs, curves, shown_cells, trade_offs
from mbt_runner.report.panels import Panel, panels
from mbt_runner.report.results import Results
from mbt_stages.store import Store

MAX_BYTES = 19_000_000
_MOST_COLUMNS = 12
_BROWSER = "<!--traces-->"
_JINJA = Environment(
    loader=PackageLoader(__name__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _picture(own: list[Panel], bare: bool, methods: list[str]) -> str:
    if not own:
        return ""
    draw(own, [svg := io.BytesIO()], bare, methods)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _fitted(tables: list[Grid]) -> Iterator[Grid]:
    """One that is too wide for a screen becomes one for each dataset or scale."""
    for grid in tables:
        if len(grid.columns) <= _MOST_COLUMNS:
            yield grid
            continue
        for above in dict.fromkeys(column.above for column in grid.columns):
            kept = [column.above == above for column in grid.columns]
            lines = [[Line(line.labels, [*compress(line.entries, kept)]) for line in own] for own in grid.sections]
            yield Grid(grid.headings, [*compress(grid.columns, kept)], lines)


def as_html(store: Store, experiment: Experiment, bare: bool = False) -> str:
    """The traces get what room the rest leaves."""
    results, cells = Results(store, experiment), shown_cells(experiment)
    first = cells[:MOST_ROWS]
    tables, picture = [], partial(_picture, methods=[cell.method for cell in first])
    for result in results.report().results:
        own = grids(result, bare)
        notes = footnotes(result, own, "Bold is the best and underlined the second best")
        figure = picture(panels(result), bare) if len(result.rows) <= MOST_ROWS else ""
        tables.append({"heading": result.heading, "grids": [*_fitted(own)], "notes": notes, "figure": figure})
    script, style = (resources.files(__name__).joinpath(name).read_text("utf-8") for name in ("page.js", "page.css"))
    steps, finished = experiment.wanted_keys(), store.finished()
    failed = given_up(store.failures()).keys() - finished
    page = _JINJA.get_template("page.html.jinja").render(
        name=experiment.name,
        steps=len(steps),
        finished=len(finished & steps.keys()),
        failed=[step.name for step in experiment.wanted_steps() if step.key in failed],
        rows=len(cells),
        most_rows=MOST_ROWS,
        has_seeds=len({cell.seed for cell in experiment.cells}) > 1,
        tables=tables,
        trade_offs=picture(trade_offs(results, experiment, first), bare),
        curves=picture(curves(store, experiment, first), True),
        costs=costs(store, experiment, first),
        rewrites=rewrites(store, experiment, first),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.replace(_BROWSER, Browser(store, first).elements(MAX_BYTES - len(page.encode())))
