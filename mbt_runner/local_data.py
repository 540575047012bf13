"""Reads a spec's datasets in the command's own process, as the `load` stage will."""

from collections.abc import Iterable

from mbt_runner.compiler.evaluation import must_be_held_out
from mbt_runner.sources import Sources
from mbt_runner.spec.load import LoadedSpec
from mbt_runner.spec.schema import Spec
from mbt_stages.data.overlap import HeldOut
from mbt_stages.data.questions import to_questions
from mbt_stages.data.sources import records_of
from mbt_stages.files import Row
from mbt_stages.stages.load import sample


def questions_of(spec: Spec, dataset: str, sources: Sources) -> Iterable[Row]:
    """A hub dataset is streamed from its start, whatever its `limit`."""
    wanted = spec.datasets[dataset]
    source = sources.data(wanted)
    records = records_of(source, sources.files.__getitem__, streaming=True)
    questions = to_questions(records, source.name, wanted.columns)
    return sample(questions, wanted.limit, spec.data_seed) if wanted.limit and wanted.path else questions


def check_files(loaded: LoadedSpec) -> dict[str, str]:
    """Reads every local dataset that is used, and says how many questions each has."""
    spec, sources, counts = loaded.spec, Sources(None), dict[str, str]()

    def counted(name: str) -> Iterable[Row]:
        total = bare = 0
        for question in questions_of(spec, name, sources):
            total, bare = total + 1, bare + (not question["passages"])
            yield question
        counts[name] = f"{total:,}" + f" ({bare:,} with no passages)" * bool(bare)

    evaluated = [name for part in loaded.parts for name in part.evaluate if spec.datasets[name].path]
    held_out = HeldOut({name: counted(name) for name in evaluated})
    if spec.train and (path := spec.datasets[spec.train].path) and any(cell.recipe.trains for cell in loaded.cells):
        is_kept_apart = any(must_be_held_out(spec, name) for name in evaluated)
        (held_out if is_kept_apart else HeldOut({})).refuse_any_in(counted(spec.train), path.rpartition("/")[2])
    return counts
