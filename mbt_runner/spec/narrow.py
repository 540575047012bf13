"""`--only` and `--skip`."""

from mbt_stages.errors import UserError, suggest


def narrow(rows: list[tuple[str, str]], only: list[str], skip: list[str]) -> set[tuple[str, str]]:
    """The (scale, label) rows that `--only` and `--skip` leave. `--only 4b --only rs` is one row."""
    scales, labels = [scale for scale, _ in rows], [label.lower() for _, label in rows]
    for name in (*only, *skip):
        if name.lower() not in (*scales, *labels):
            raise UserError(
                f"'{name}' is no scale or method of this spec. {suggest(name, dict.fromkeys(scales + labels))}"
            )
    wanted, unwanted = {name.lower() for name in only}, {name.lower() for name in skip}
    kept_scales, kept_labels = ((wanted & set(names) or set(names)) - unwanted for names in (scales, labels))
    kept = {(scale, label) for scale, label in rows if scale in kept_scales and label.lower() in kept_labels}
    if rows and not kept:
        raise UserError("--only and --skip leave no cell. Name fewer.")
    return kept
