"""How many requests the judge gets, against one for each row. A real student's answers go to a real judge."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figure import Figure, alone
from models import JUDGE
from support import ROOT, SPECS, Bench


def _judged(folder: Path, seeds: int) -> tuple[int, int, int, int]:
    """A second experiment follows the first in one store, and shares only its judge and questions."""
    common = ["methods=[base]", f"judge={JUDGE}", "metrics=[llm]", f"prompts.student={ROOT}/tests/small/student.jinja"]
    runs = [[f"name=run{run}", f"seeds={list(range(run * seeds, (run + 1) * seeds))}"] for run in (0, 1)]
    benches = [Bench(folder, SPECS / "demo.yaml", *common, *run).run() for run in runs]
    steps = [step for made in benches for step in made.experiment.steps.values() if step.stage == "judge"]
    store = benches[0].store
    asked = Counter(row["request"] for step in steps for row in store.rows(step.key))
    sent = sum(store.manifest(step.key).summary.metrics["requests_sent"] for step in steps)
    rows, unanswered = asked.total(), asked.pop(None, 0)
    return rows, unanswered, len(asked), int(sent)


def judging(folder: Path, large: bool) -> Iterator[Figure]:
    for seeds in (2, 12)[: 1 + large]:
        rows, unanswered, distinct, sent = alone(_judged, folder / str(seeds), seeds)
        detail = f"{sent} requests for {rows} rows, of which {unanswered} have no answer; {sent - distinct} sent twice"
        yield Figure(f"Judging {2 * seeds} cells in two runs", rows / sent, rows / distinct, detail)
