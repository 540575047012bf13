"""Commands that read specs and change nothing: validate, schema, render, plan."""

import json
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

from typer import Argument, Option

from mbt_k8s.errors import ClusterError
from mbt_k8s.site import Site
from mbt_runner.capacity import Capacity
from mbt_runner.cli.console import print_columns, say
from mbt_runner.cli.options import Json, Options, tolerant_sources
from mbt_runner.compiler import compile_spec
from mbt_runner.lab import Lab
from mbt_runner.local_data import check_files
from mbt_runner.manifests import manifest
from mbt_runner.plan import Plan, PlannedStep, make_plan, unresolved
from mbt_runner.runtimes.local import LocalRuntime
from mbt_runner.schedule import simulate
from mbt_runner.sources import Sources
from mbt_runner.spec.layers import read_text
from mbt_runner.spec.load import LoadedSpec, load_spec
from mbt_runner.spec.reference import reference
from mbt_runner.spec.schema import Spec
from mbt_stages.errors import UserError
from mbt_stages.store import Store

Specs = Annotated[list[Path], Argument(metavar="SPEC...", show_default=False)]


def validate(options: Options, specs: Specs) -> None:
    """Check specs with their prompts, code and local data, offline."""
    problems = []
    for path in specs:
        try:
            [(loaded, cells)] = options.narrowed([load_spec(path, options.set or (), runnable=False)])
            counts = ", ".join(f"{name} {count}" for name, count in check_files(loaded).items())
        except UserError as error:
            problems.append(str(error))
        else:
            size = f"{len(cells)} cell{'s' * (len(cells) > 1)}" if cells else "to be extended"
            print(f"{path}: valid, {size}" + (counts and f". Questions: {counts}"))
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))


def schema(form: Annotated[Literal["json", "markdown"], Option("--format")] = "json") -> None:
    """Print the JSON Schema of specs, for editors, or as a reference to read."""
    found = Spec.model_json_schema()
    print(json.dumps(found, indent=2) if form == "json" else reference(found).rstrip())


def render(
    options: Options,
    spec: Annotated[Path, Argument(metavar="SPEC")],
    site: Annotated[Path | None, Option(metavar="FILE", help="Helm values. Default: the chart's.")] = None,
) -> None:
    """Print the Kubernetes Jobs that a spec compiles to, offline."""
    [(loaded, cells)] = options.narrowed(options.load([spec]))
    where = Site.from_values(read_text(site), str(site)) if site else Site()
    steps = compile_spec(loaded, cells, Sources(None), Capacity(gpu_pools=where.pools)).wanted_steps()
    unknown = unresolved(steps)
    for job in simulate([steps], set(), where.release, where.pools):
        print("---", manifest(job, where, placeholder=any(step.key in unknown for step in job.steps)), sep="\n")


def _plan(options: Options, specs: list[LoadedSpec], lab: Lab) -> Plan:
    capacity, sources = lab.capacity(), tolerant_sources(lab, [loaded.name for loaded in specs])
    experiments = [compile_spec(loaded, cells, sources, capacity) for loaded, cells in options.narrowed(specs)]
    for problem in sources.problems:
        say(f"Not resolved: {problem}", "yellow")
    applied = lab.names()
    earlier = [lab.experiment(experiment.name) for experiment in experiments if experiment.name in applied]
    prefix = LocalRuntime.prefix if options.is_local(specs) else Site().release
    return make_plan(experiments, earlier, lab.history(), prefix, capacity)


def _hours(hours: float) -> str:
    return "under 0.1 GPU-hours" if hours < 0.05 else f"about {hours:,.{int(hours < 10)}f} GPU-hours"


def _remark(step: PlannedStep) -> str:
    if not (found := step.estimate):
        return step.reason
    unit = "rollouts" if step.stage == "grpo" else "rows"
    if not found.measured_on:
        return f"{step.reason}; {_hours(found.gpu_hours)}, modelled"
    where = "" if found.measured_on_gpu else " on a CPU"
    doubt = f", which errs high ({_hours(found.modelled_gpu_hours)} modelled)" if found.errs_high else ""
    return f"{step.reason}; {_hours(found.gpu_hours)}, at the pace of {found.measured_on:,} {unit}{where}{doubt}"


def plan(options: Options, specs: Specs, as_json: Json = False) -> None:
    """List what would run, what is reused, and why. Changes nothing."""
    loaded = options.load(specs)
    try:
        made = _plan(options, loaded, options.lab(loaded))
    except ClusterError as error:
        say(f"{error}\nThis plan is for an empty store and the chart's defaults.", "yellow")
        with TemporaryDirectory() as empty:
            made = _plan(options, loaded, Lab(Store(Path(empty)), lambda: Capacity(gpu_pools=Site().pools)))
    if as_json:
        print(made.model_dump_json(indent=2))
        return
    words = {"cached": "reuse", "todo": "run", "unknown": "unknown"}
    print_columns(((words[s.state], s.name, _remark(s)) for s in made.steps), {"reuse": "green", "run": "yellow"})
    counts = Counter(step.state for step in made.steps)
    unknown = f", {counts['unknown']} unknown" if counts["unknown"] else ""
    steps = f"{counts['cached']} reused, {counts['todo']} to run{unknown}"
    print(f"\nCells: {len(made.cells)}. Steps: {steps}. Jobs: {len(made.jobs)}.")
    bases = Counter(step.estimate.basis for step in made.steps if step.estimate)
    if bases:
        print(
            f"Estimate: {_hours(made.estimated_gpu_hours)}, with model starts. Steps at the pace of a finished one: "
            f"{bases['throughput']}. Steps modelled for an H100: {bases['model']}."
        )
    if doubtful := [step.estimate for step in made.steps if step.estimate and step.estimate.errs_high]:
        lower = made.estimated_gpu_hours + sum(found.modelled_gpu_hours - found.gpu_hours for found in doubtful)
        print(
            f"{len(doubtful)} of those paces are of too few rows to fill a GPU. With these modelled: {_hours(lower)}."
        )
