"""`--only` and `--skip`."""

from mbt_runner.experiment import View
from mbt_stages.errors import UserError, suggest


def narrow(views: list[View], only: list[str], skip: list[str], with_bases: bool = False) -> set[tuple[str, str]]:
    """The (scale, label) rows that are left. `--only 4b --only rs` is one row, and a sweep's method names all its rows.

    `with_bases` adds the base that a kept row's metrics compare with, unless it is skipped.
    """
    rows = [row for view in views for row in view.rows]
    scales = dict.fromkeys(row.scale for row in rows)
    labels = dict.fromkeys(name.lower() for row in rows for name in (row.stem, row.method))
    for name in (*only, *skip):
        if name.lower() not in scales | labels:
            raise UserError(f"'{name}' is no scale or method of this spec. {suggest(name, scales | labels)}")
    wanted, unwanted = {name.lower() for name in only}, {name.lower() for name in skip}

    def passes(kind: dict[str, None], *names: str) -> bool:
        own = {name.lower() for name in names}
        return own.isdisjoint(unwanted) and (wanted.isdisjoint(kind) or not own.isdisjoint(wanted))

    kept = {(r.scale, r.method) for r in rows if passes(scales, r.scale) and passes(labels, r.stem, r.method)}
    if rows and not kept:
        raise UserError("--only and --skip leave no cell. Name fewer.")
    comparing = [row for view in views if with_bases and view.compares for row in view.rows]
    bases = {(row.scale, row.base) for row in comparing if row.base and (row.scale, row.method) in kept}
    return kept | {(scale, label) for scale, label in bases if label.lower() not in unwanted}
