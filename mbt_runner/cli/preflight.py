"""What `apply` checks and arranges before it records an experiment."""

import uuid
from collections.abc import Set
from pathlib import Path
from typing import TYPE_CHECKING

from mbt_k8s.site import Site
from mbt_runner.cli.console import say
from mbt_runner.experiment import Experiment
from mbt_runner.lab import Lab
from mbt_runner.manifests import request_for
from mbt_runner.schedule import simulate
from mbt_stages.errors import UserError

if TYPE_CHECKING:
    from mbt_k8s.connection import Cluster

_PART_BYTES = 4 * 2**20


def check_fit(cluster: "Cluster", site: Site, experiments: list[Experiment], finished: Set[str]) -> None:
    """Against the nodes and quotas that this user may list."""
    from mbt_k8s.fit import misfit

    nodes, quotas = cluster.nodes(), cluster.quotas()
    if nodes or quotas:
        for job in simulate([experiment.wanted_steps() for experiment in experiments], finished, "", site.pools):
            if fault := misfit(request_for(job, site), site, nodes, quotas):
                raise UserError(f"{job.steps[0].name} {fault}")


def upload(lab: Lab, files: dict[str, Path]) -> None:
    for sha in lab.missing_files(list(files)):
        path, name = files[sha], uuid.uuid4().hex
        size = path.stat().st_size
        if size > 16 * _PART_BYTES:
            say(f"Copying {path} to the store ({size / 2**20:.0f} MiB)")
        with path.open("rb") as file:
            for offset in range(0, max(size, 1), _PART_BYTES):
                lab.upload(sha, name, offset, file.read(_PART_BYTES), last=offset + _PART_BYTES >= size)
