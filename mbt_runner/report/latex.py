"""A result as LaTeX tables, and a report as a document."""

import re
from collections.abc import Collection, Iterator
from itertools import groupby

from mbt_runner.report.grid import ARROWS, NOISE, TICK, Entry, Grid, footnotes, grids
from mbt_runner.report.metrics import HIGHER, LOWER
from mbt_runner.report.model import Report, Result

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}  # or the \\ before a label would take these as options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r"\texttt{\char34}"}
    | {"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}", "\N{PLUS-MINUS SIGN}": r"$\pm$"}
    | {ARROWS[HIGHER]: r"$\uparrow$", ARROWS[LOWER]: r"$\downarrow$", NOISE: r"$\dagger$", TICK: r"$\surd$"}
)
_RANKS = {1: r"\textbf{%s}", 2: r"\underline{%s}", None: "%s"}
_NEEDS = r"""% Needs \usepackage{booktabs}. With \usepackage{graphicx}, a wide table also shrinks to fit.
\providecommand{\resizebox}[3]{#3}
% A character that this LaTeX has no glyph for stands as its code point.
\providecommand{\unichar}[2]{\ifdefined\Umathcode#1\else\ifcsname u8:\detokenize{#1}\endcsname#1\else{[U+#2]}\fi\fi}"""
_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,landscape,margin=15mm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}"""


def escape(text: str) -> str:
    escaped = re.sub("-(?=-)", "-{}", text.translate(_ESCAPES))
    return re.sub(r"[^\x00-\x7f]", lambda found: rf"\unichar{{{found[0]}}}{{{ord(found[0]):04X}}}", escaped)


def _number(text: str) -> str:
    return re.sub(r"^-(?=\d)", "$-$", text)


def _entry(entry: Entry) -> str:
    parts = [
        _RANKS[entry.rank] % _number(entry.value),
        entry.noise and r"$^\dagger$",
        entry.spread and rf"{{\scriptsize\,$\pm{entry.spread}$}}",
        entry.low and rf"\,${{}}_{{{entry.low}}}^{{{entry.high}}}$",
        entry.paper and rf" {{\scriptsize({_number(entry.paper)})}}",
    ]
    return "".join(parts)


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _spanning_heads(grid: Grid) -> Iterator[str]:
    heads, rules, last = [""] * len(grid.headings), [], len(grid.headings)
    for above, own in groupby(grid.columns, key=lambda column: column.above):
        first, last = last + 1, last + len(list(own))
        heads.append(rf"\multicolumn{{{last - first + 1}}}{{c}}{{{escape(above)}}}")
        rules.append(rf"\cmidrule(lr){{{first}-{last}}}")
    yield from (_row(heads), " ".join(rules))


def _tabular(grid: Grid) -> Iterator[str]:
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{{'l' * len(grid.headings)}{'r' * len(grid.columns)}}}"
    yield r"\toprule"
    if grid.columns[0].above:
        yield from _spanning_heads(grid)
    yield _row([escape(text) for text in (*grid.headings, *(column.title for column in grid.columns))])
    method = grid.headings.index("Method")
    for section in grid.sections:
        yield r"\midrule"
        for index, line in enumerate(section):
            repeats = method if index and line.labels[:method] == section[0].labels[:method] else 0
            labels = [""] * repeats + [f"{{{escape(label)}}}" for label in line.labels[repeats:]]
            yield _row([*labels, *map(_entry, line.entries)])
    yield from (r"\bottomrule", r"\end{tabular}}")


def as_latex(result: Result, bare: bool = False) -> str:
    """The notes follow the floats as a paragraph, since a long list would run off a float's page."""
    tables = grids(result, bare)
    ranks, intervals = "Bold is the best and underlined the second best", "Sub- and superscripts bound"
    key, *notes = map(escape, footnotes(result, tables, ranks, intervals))
    lines = [_NEEDS]
    for grid in tables:
        lines += [r"\begin{table}[!ht]", r"\centering", rf"\caption{{{escape(result.heading)}}}", r"\smallskip"]
        lines += [r"\renewcommand{\arraystretch}{1.25}\setlength{\tabcolsep}{4pt}", *_tabular(grid), r"\par\smallskip"]
        lines += [rf"\parbox{{\linewidth}}{{\footnotesize {key}}}", r"\end{table}"]
    if notes:
        lines.append(r"{\footnotesize\raggedright\noindent " + "\n".join(notes) + r"\par}")
    return "\n".join(lines) + "\n"


def as_document(report: Report, with_figures: Collection[str]) -> str:
    """Reads each result from `tables/` and `figures/` beside it."""
    lines = [_PREAMBLE, r"\makeatletter\renewcommand{\@makecaption}[2]{\textbf{#2}\par}\makeatother"]
    for result in report.results:
        lines.append(rf"\input{{tables/{result.name}.tex}}")
        if result.name in with_figures:
            size = r"width=\linewidth,height=0.6\textheight,keepaspectratio"
            lines.append(rf"\begin{{center}}\includegraphics[{size}]{{figures/{result.name}.pdf}}\end{{center}}")
        lines.append(r"\clearpage")
    return "\n".join([*lines, r"\end{document}", ""])
