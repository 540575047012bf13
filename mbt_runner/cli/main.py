"""The commands, and the one place where an error becomes a message."""

import sys

import typer

from mbt_k8s.errors import ClusterError
from mbt_runner.cli import apply, experiments, export, gc, init, preview, report, score, specs, ui
from mbt_runner.cli.console import say
from mbt_runner.cli.options import with_options
from mbt_stages.errors import UserError

app = typer.Typer(
    help="Run Metacognitive Behavioral Tuning experiments from a YAML spec, on this machine or on Kubernetes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(init.init)
for command in (
    specs.validate,
    preview.preview,
    specs.render,
    specs.plan,
    apply.apply,
    experiments.status,
    experiments.logs,
    experiments.cancel,
    report.report,
    export.export,
    experiments.delete,
    gc.gc,
    ui.ui,
):
    app.command()(with_options(command))
app.command()(score.score)
app.command()(specs.schema)


def main() -> None:
    try:
        app()
    except (UserError, ClusterError) as error:
        say(str(error), "red")
        sys.exit(1)
    except OSError as error:
        say(
            f"{error.filename or 'A file or connection failed'}: {error.strerror or error}. Mend that and try again.",
            "red",
        )
        sys.exit(1)
