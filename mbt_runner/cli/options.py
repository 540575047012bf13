"""The options that commands share, and the spec and store that they lead to."""

import getpass
import inspect
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from mbt_runner.api import PORT, remote_lab
from mbt_runner.experiment import NAME_PATTERN
from mbt_runner.lab import Lab
from mbt_runner.runtimes.local import capacity_of, find_gpus
from mbt_runner.sources import Sources
from mbt_runner.spec.cell import Cell
from mbt_runner.spec.load import LoadedSpec, load_spec
from mbt_runner.spec.narrow import narrow
from mbt_runner.spec.smoke import rehearsal, smoke_name
from mbt_stages.errors import UserError
from mbt_stages.store import Store

if TYPE_CHECKING:
    from mbt_k8s.connection import Cluster

DEFAULT_STORE = Path(".mbt")
Json = Annotated[bool, Option("--json", help="Print JSON.")]
_SPEC, _WHERE = "Spec", "Where it runs"


@dataclass
class Options:
    set: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change a setting, as in sft.epochs=2.", rich_help_panel=_SPEC),
    ] = None
    only: Annotated[
        list[str] | None, Option(metavar="NAME", help="Keep just this method or scale.", rich_help_panel=_SPEC)
    ] = None
    skip: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave out this method or scale.", rich_help_panel=_SPEC)
    ] = None
    smoke: Annotated[
        bool, Option("--smoke", help="The spec's rehearsal on a few rows, not the real run.", rich_help_panel=_SPEC)
    ] = False
    runtime: Annotated[
        Literal["local", "kubernetes"] | None, Option(help="Default: the spec's.", rich_help_panel=_WHERE)
    ] = None
    store: Annotated[
        Path | None, Option(metavar="DIR", help="The local store. Default: .mbt", rich_help_panel=_WHERE)
    ] = None
    context: Annotated[str | None, Option(help="Default: kubectl's current one.", rich_help_panel=_WHERE)] = None
    namespace: Annotated[
        str | None, Option("--namespace", "-n", help="Default: the context's.", rich_help_panel=_WHERE)
    ] = None

    def load(self, paths: list[Path]) -> list[LoadedSpec]:
        specs = [load_spec(path, self.set or ()) for path in paths]
        specs = list(map(rehearsal, specs)) if self.smoke else specs
        if len({loaded.name for loaded in specs}) < len(specs):
            raise UserError("Two of these specs have the same `name`. Give each its own.")
        return specs

    def narrowed(self, specs: list[LoadedSpec]) -> list[tuple[LoadedSpec, list[Cell]]]:
        """The specs that `--only` and `--skip` leave any cells of, with those cells."""
        views = [view for loaded in specs for view in loaded.views]
        kept = narrow(views, self.only or [], self.skip or [], with_bases=True)
        found = [(loaded, [cell for cell in loaded.cells if (cell.scale, cell.label) in kept]) for loaded in specs]
        return [(loaded, cells) for loaded, cells in found if cells or not loaded.cells]

    def is_local(self, specs: list[LoadedSpec]) -> bool:
        """With no spec to say, a run is local if a local store is named, or is here and no cluster is named."""
        on_cluster = bool(self.context or self.namespace or self.runtime == "kubernetes")
        if on_cluster and (self.store or self.runtime == "local"):
            raise UserError("These options name both a local store and a cluster. Keep those for one of them.")
        if self.runtime:
            return self.runtime == "local"
        if runtimes := {loaded.spec.runtime for loaded in specs}:
            if len(runtimes) > 1:
                raise UserError("These specs name different runtimes. Choose one with --runtime.")
            if self.store and runtimes == {"kubernetes"}:
                raise UserError("--store is for local runs, and this spec runs on Kubernetes. Add --runtime local.")
            if (self.context or self.namespace) and runtimes == {"local"}:
                raise UserError("--context and -n are for clusters, and this spec is local. Add --runtime kubernetes.")
            return runtimes == {"local"}
        return bool(self.store) or (DEFAULT_STORE.is_dir() and not (self.context or self.namespace))

    def place(self) -> str:
        """The options that lead to the store which `lab` has opened."""
        if "cluster" not in vars(self):
            return shlex.join(["--store", str(self.store or DEFAULT_STORE)])
        return shlex.join([*(["--context", self.context] if self.context else []), "-n", self.cluster.namespace])

    def refuse(self, command: str, *names: str) -> None:
        """For options that would seem to narrow what a command destroys."""
        for name in names:
            if getattr(self, name):
                raise UserError(f"`{command}` cannot be narrowed with --{name}. Leave that out to act on all of it.")

    def local_store(self) -> Store:
        return Store(self.store or DEFAULT_STORE)

    def user(self) -> str:
        """The login name and, once a cluster is in use, the name there: a lab may share either."""
        names = dict.fromkeys(
            [getpass.getuser(), self.cluster.identity().get("username") if "cluster" in vars(self) else ""]
        )
        return re.sub(r"[^\w.@:+-]|^\W", "_", "+".join(filter(None, names)), flags=re.ASCII)[:200]

    @cached_property
    def cluster(self) -> "Cluster":
        from mbt_k8s.connection import Cluster

        return Cluster.from_kubeconfig(self.context, self.namespace)

    def lab(self, specs: list[LoadedSpec]) -> Lab:
        if self.is_local(specs):
            return Lab(self.local_store(), lambda: capacity_of(find_gpus()))
        from mbt_k8s.forward import Forward

        return remote_lab(Forward(self.cluster, "controller", PORT).http)

    def find(self, target: str | None) -> tuple[Lab, str | None, LoadedSpec | None]:
        """For a command that takes a spec's file or an experiment's name: the lab, the name, and the spec if any."""
        if target and (
            target.endswith((".yaml", ".yml")) or Path(target).is_file() or not re.match(NAME_PATTERN, target)
        ):
            [loaded] = self.load([Path(target)])
            return self.lab([loaded]), loaded.name, loaded
        return self.lab([]), smoke_name(target) if target and self.smoke else target, None


def tolerant_sources(lab: Lab, names: list[str]) -> Sources:
    """They move and keep no pin, and go on without what cannot be reached."""
    return Sources(partial(lab.pin, update=False, keep=False, names=names), tolerant=True)


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Offers the fields of `Options` as flags, and passes them on as the command's first argument."""
    shared = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in fields(Options)
    ]

    @wraps(command)
    def wrapper(**given: Any) -> None:
        command(Options(**{parameter.name: given.pop(parameter.name) for parameter in shared}), **given)

    parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
