"""A few rows of a step as a page for people to read, in the store and in MLflow."""

import textwrap
from collections.abc import Iterable
from itertools import islice

from mbt_stages.attempt import Attempt
from mbt_stages.store import SAMPLES

_COUNT = 5


def write_samples(attempt: Attempt, samples: Iterable[dict[str, str]]) -> None:
    # An indented block shows any text as it is, tags and backticks included.
    parts = [
        f"## Sample {number}\n\n"
        + "".join(f"**{title}**\n\n{textwrap.indent(text, '    ')}\n\n" for title, text in sample.items() if text)
        for number, sample in enumerate(islice(samples, _COUNT), 1)
    ]
    (attempt.output / SAMPLES).write_text("".join(parts), encoding="utf-8")
