"""Compiles a request for a container into a Job's YAML."""

import json
import re
from dataclasses import dataclass, field
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from mbt_k8s.site import Pool, Site

APP = "mbt-runner"
GANG = "mbt-runner/gang"


@dataclass(frozen=True)
class JobRequest:
    """Amounts are for each pod."""

    name: str
    command: list[str]
    cpus: int
    memory_mib: int
    memory_limit_mib: int
    shared_memory_mib: int
    gpus: int = 0
    pool: Pool | None = None
    pods: int = 1
    gang: bool = False
    """Its pods work only together, so none is replaced alone. They reach the first at `leader_of`."""
    annotations: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    """Variables that hold the `token` of a Secret."""


def leader_of(job: str, site: Site) -> str:
    return f"{job}-0.{site.release}-peers"


def labels(component: str, release: str | None = None) -> dict[str, str]:
    found = {"name": APP, "component": component, "instance": release}
    return {f"app.kubernetes.io/{name}": value for name, value in found.items() if value}


def selector(component: str, release: str | None = None) -> str:
    return ",".join(f"{name}={value}" for name, value in labels(component, release).items())


def _as_yaml(value: object) -> str:
    """Every value is written as JSON with YAML's escapes, so no text can add to a manifest's structure."""
    return re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", json.dumps(value, ensure_ascii=False))


@cache
def _template() -> Template:
    jinja = Environment(
        loader=PackageLoader("mbt_k8s"),
        undefined=StrictUndefined,
        finalize=_as_yaml,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return jinja.get_template("job.yaml.jinja")


def render_job(job: JobRequest, site: Site) -> str:
    # A user with no passwd entry needs a name and a writable home, or torch's and vLLM's caches fail.
    env = {"USER": "mbt", "HOME": "/scratch", "TMPDIR": "/scratch", **job.env, **site.env}
    if not job.gpus:  # a CUDA image asks NVIDIA's runtime for all the node's GPUs
        env["NVIDIA_VISIBLE_DEVICES"] = "void"
    annotations = job.annotations | ({GANG: "true"} if job.gang else {})
    return _template().render(job=job, site=site, env=env, labels=labels("job", site.release), annotations=annotations)
