"""The init command."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

import mbt_runner
from mbt_runner.cli.console import say


def init(folder: Annotated[Path, Argument(metavar="[DIR]", help="Default: the current folder.")] = Path()) -> None:
    """Write specs/ with the demo, the examples and the paper's experiments. No file is overwritten."""
    package = Path(mbt_runner.__file__).parent
    shipped = package / "specs" if (package / "specs").is_dir() else package.parent / "specs"  # or in a checkout
    target, written, kept = folder / "specs", 0, []
    for source in sorted(path for path in shipped.rglob("*") if path.is_file() and "__pycache__" not in path.parts):
        copy = target / source.relative_to(shipped)
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(source.read_bytes())
            written += 1
        elif copy.read_bytes() != source.read_bytes():
            kept.append(str(copy))
    if kept:
        say(f"Kept your own {', '.join(kept)}.", "yellow")
    say(f"Wrote {written} files to {target}. Next: mbt-run apply {shlex.quote(str(target / 'demo.yaml'))}")
