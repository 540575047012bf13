"""Draws panels as one figure."""

import math
import threading
from collections.abc import Sequence
from itertools import cycle, groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from mbt_runner.report.model import Estimate
from mbt_runner.report.panels import Bars, Curves, Errors, Panel, Plane

_PER_ROW, _FEW_POINTS = 3, 20
# The paper's methods keep one colour in every figure, after Paul Tol's scheme for colour-blind readers.
_COLOURS = {
    "base": "#999999",
    "prompt": "#88ccee",
    "grpo": "#44aa99",
    "rs": "#117733",
    "tokenskip": "#999933",
    "limopro": "#ddcc77",
    "distill": "#d5a2cc",
    "distill+grpo": "#aa4499",
    "direct-r": "#ee8866",
    "distill-r": "#882255",
    "mbt-s-sft": "#e6b3bb",
    "mbt-s": "#cc6677",
    "mbt-r-sft": "#9990c4",
    "mbt-r": "#332288",
}
_SPARE = ("rs", "direct-r", "distill+grpo", "prompt", "tokenskip", "distill-r", "grpo", "mbt-s", "mbt-r", "limopro")
"""Whose colours other rows take first, so that neighbours differ most."""
_MARKERS = "osv^DPX<>h*"
_INCLUSIVE, _EXCLUSIVE = "#cc6677", "#dddddd"
_PAPER: dict[str, Any] = {"marker": "D", "markersize": 3, "color": "black", "markerfacecolor": "white", "linestyle": ""}
_STYLE: Any = {
    "text.parse_math": False,  # a label may hold a $
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.format": "svg",  # for a file with no name
}
_DRAWING = threading.Lock()
"""The style is global, and the controller draws on several threads."""


class _Look(NamedTuple):
    colour: str
    marker: str


class _Painter:
    def __init__(self, panels: list[Panel], bare: bool, others: Sequence[str]) -> None:
        self._bare = bare
        planes = [method for panel in panels if isinstance(panel, Plane) for method in panel.values]
        bars = [method for panel in panels if isinstance(panel, Bars) for _, method in panel.values]
        lines = [method for panel in panels if isinstance(panel, Curves) for method in panel.values]
        drawn = dict.fromkeys(planes + bars + lines)
        methods = dict.fromkeys(others) | drawn
        spare = cycle([_COLOURS[method] for method in _SPARE if method not in methods] or ["black"])
        colours = (_COLOURS.get(method) or next(spare) for method in methods)
        self._looks = dict(zip(methods, map(_Look, colours, cycle(_MARKERS)), strict=True))
        self.legend: dict[str, Any] = {
            method: Line2D([], [], color=look.colour, marker=look.marker if planes else "s", linestyle="", markersize=7)
            for method, look in self._looks.items()
            if method in drawn
        }
        self.has_paper = False

    def bars(self, axes: Axes, panel: Bars) -> None:
        scales = list(dict.fromkeys(scale for scale, _ in panel.values))
        methods = [method for method in self._looks if any((scale, method) in panel.values for scale in scales)]
        width = 0.84 / len(methods)
        for (scale, method), estimate in panel.values.items():
            x = scales.index(scale) + (methods.index(method) - (len(methods) - 1) / 2) * width
            axes.bar(x, estimate.value, 0.92 * width, color=self._looks[method].colour)
            self._annotate(axes, x, estimate, is_upright=True)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_xticks(range(len(scales)), scales)
        axes.set_ylabel(panel.label)
        axes.grid(axis="y")

    def plane(self, axes: Axes, panel: Plane) -> None:
        for method, (x, y) in panel.values.items():
            colour, marker = self._looks[method]
            if not self._bare:
                axes.plot([x.low, x.high], [y.value] * 2, [x.value] * 2, [y.low, y.high], color=colour, linewidth=1)
            axes.plot(x.value, y.value, color=colour, marker=marker, markersize=7, markeredgecolor="white", zorder=3)
        axes.set(xlabel=panel.x, ylabel=panel.y)
        axes.locator_params("x", nbins=5)
        axes.grid()
        for (low, high), set_limits in ((axes.get_xlim(), axes.set_xlim), (axes.get_ylim(), axes.set_ylim)):
            if panel.of_shares:
                set_limits(max(low, -0.01), min(high, 1.01))

    def curves(self, axes: Axes, panel: Curves) -> None:
        for method, points in panel.values.items():
            dots = "o" if len(points) < _FEW_POINTS else ""
            axes.plot([*points], [*points.values()], color=self._looks[method].colour, linewidth=1.2, marker=dots, ms=3)
        axes.set(xlabel="Update", ylabel=panel.label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.grid()

    def errors(self, axes: Axes, panel: Errors) -> None:
        for y, estimate in enumerate(panel.values.values()):
            axes.barh(y, 100, 0.55, color=_EXCLUSIVE)
            axes.barh(y, estimate.value, 0.55, color=_INCLUSIVE)
            axes.text(0, y - 0.3, f" {estimate.value:.1f}% of {estimate.n}", va="bottom", fontsize=8)
            self._annotate(axes, y, estimate, is_upright=False)
        axes.set_yticks(range(len(panel.values)), list(panel.values))
        axes.set(xlim=(0, 100), ylim=(len(panel.values) - 0.5, -0.7), xlabel="Wrong answers (%)")
        self.legend["Answer-inclusive: the reasoning had the answer"] = Patch(color=_INCLUSIVE)
        self.legend["Answer-exclusive"] = Patch(color=_EXCLUSIVE)

    def _annotate(self, axes: Axes, at: float, estimate: Estimate, is_upright: bool) -> None:
        """A bar's interval, and the paper's value."""
        if self._bare:
            return
        step = 1 if is_upright else -1
        axes.plot(*([at, at], [estimate.low, estimate.high])[::step], color="black", linewidth=1)
        if estimate.paper is not None:
            axes.plot(*(at, estimate.paper)[::step], **_PAPER)
            self.has_paper = True


def _rows(panels: list[Panel]) -> list[list[Panel]]:
    """A few panels stand side by side, as in Figure 3. Of more, each kind starts a row."""
    kinds = [panels] if len(panels) <= _PER_ROW else [list(own) for _, own in groupby(panels, key=type)]
    return [own[start : start + _PER_ROW] for own in kinds for start in range(0, len(own), _PER_ROW)]


def _height(panel: Panel) -> float:
    return 0.9 + 0.55 * min(len(panel.values), 40) if isinstance(panel, Errors) else 2.9


def draw(panels: list[Panel], files: Sequence[Path | BinaryIO], bare: bool, methods: Sequence[str] = ()) -> None:
    """Figures that are given the same `methods` draw each of them alike."""
    rows, painter = _rows(panels), _Painter(panels, bare, methods)
    heights, columns = [max(map(_height, row)) for row in rows], max(map(len, rows))
    width = max(3.5 * columns, 5.5)
    with _DRAWING, matplotlib.rc_context(_STYLE):
        figure = Figure(layout="constrained")
        places = figure.add_gridspec(len(rows), columns, height_ratios=heights)
        for y, row in enumerate(rows):
            for x, panel in enumerate(row):
                axes = figure.add_subplot(places[y, x], title=panel.title)
                match panel:
                    case Bars():
                        painter.bars(axes, panel)
                    case Plane():
                        painter.plane(axes, panel)
                    case Curves():
                        painter.curves(axes, panel)
                    case Errors():
                        painter.errors(axes, panel)
        legend = painter.legend | ({} if bare else {"95% interval": Line2D([], [], color="black", linewidth=1)})
        if painter.has_paper:
            legend["The paper's value"] = Line2D([], [], **_PAPER)
        across = max(int(width / (0.55 + 0.065 * max(map(len, legend)))), 1)
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=across, frameon=False)
        figure.set_size_inches(width, sum(heights) + 0.22 * math.ceil(len(legend) / across))
        for file in files:
            figure.savefig(file, dpi=200)
