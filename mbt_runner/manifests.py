"""Describes a Job to the Kubernetes templates: its command, its environment and its share of a node."""

import math
import os
from pathlib import Path

from mbt_k8s.render import JobRequest, leader_of, render_job
from mbt_k8s.site import Pool, Site
from mbt_runner.capacity import TRAINING_MEMORY
from mbt_stages.hardware import CPUS_PER_GPU
from mbt_stages.team import LEADER_VARIABLE
from mbt_stages.tracking import ARTIFACTS_VARIABLE, DATABASE_VARIABLE, SERVER_VARIABLE
from mbt_stages.training.memory import GIB
from mbt_stages.work import Job

_NAMED_STEPS = 100
_OFFLOADED_STATE = 10
"""Times the bfloat16 weights."""


def site_environment(site: Site) -> dict[str, str]:
    """Of the controller and of every Job."""
    external, hub = site.external_mlflow, site.hub
    values = {
        SERVER_VARIABLE: external.url or f"http://{site.release}-mlflow:5000",
        DATABASE_VARIABLE: external.url or site.postgres_secret or "sqlite",
        ARTIFACTS_VARIABLE: "upload" if external.upload_artifacts else "path" if external.url else "link",
        "HF_ENDPOINT": hub.endpoint,
        "HF_HUB_CACHE": hub.cache_claim and site.cache_path,
        "HF_HUB_OFFLINE": "1" * hub.offline,
    }
    return {name: value for name, value in values.items() if value}


def enter_site(path: Path) -> Site:
    """For the chart's own pods. The hub's client must not have been imported."""
    site = Site.model_validate_json(path.read_bytes())
    os.environ.update(site_environment(site) | site.env)
    return site


def _memory_gib(job: Job, pool: Pool | None) -> tuple[float, float]:
    """Of one pod: all that it needs, and the shared part. A training process reads a float32 policy and reference."""
    if job.model is None or pool is None:
        return 4, 1 / 4
    weights, gpus = job.model.weights.size / GIB, job.gpus // job.pods
    extra = weights
    if job.steps[0].kind == "training":
        may_offload = TRAINING_MEMORY * weights > job.gpus * pool.memory_gib
        extra = weights * (4 * gpus + _OFFLOADED_STATE * may_offload / job.pods)
    return 12 * gpus + extra, 4 * gpus + weights / 4


def request_for(job: Job, site: Site, placeholder: bool = False) -> JobRequest:
    pool = next((pool for pool in site.pools if pool.name == job.pool), site.pools[0]) if job.gpus else None
    gpus, (memory, shared) = job.gpus // job.pods, _memory_gib(job, pool)
    memory_mib = math.ceil(1024 * memory * site.memory_scale)
    annotations = {"mbt-runner/steps": ", ".join(step.name for step in job.steps[:_NAMED_STEPS])}
    if job.model:
        annotations["mbt-runner/model"] = job.model.weights.name
    if placeholder:
        annotations["mbt-runner/placeholder"] = (
            "Hub commits were not looked up. The name's hash is a placeholder, and sizes are guessed from model names."
        )
    leader = {LEADER_VARIABLE: leader_of(job.name, site)} if job.is_gang else {}
    served = [step.endpoint for step in job.steps if step.endpoint]
    keys = {found.api_key_env: site.secret_for(found.api_key_env, found.url) for found in served if found.api_key_env}
    if any(step.settings.get("hub") for step in job.steps):
        keys["HF_TOKEN"] = site.hub.token_secret
    return JobRequest(
        name=job.name,
        command=["mbt-stage", site.store_path, job.name],
        cpus=max(CPUS_PER_GPU * gpus, 1),
        memory_mib=memory_mib,
        memory_limit_mib=memory_mib * 2 ** (1 + job.setbacks.get("memory", 0)),
        shared_memory_mib=math.ceil(1024 * shared),
        gpus=gpus,
        pool=pool,
        pods=job.pods,
        gang=job.is_gang,
        annotations=annotations,
        env={**site_environment(site), **leader, "PYTHONUNBUFFERED": "1"},
        secrets={name: secret for name, secret in keys.items() if secret},
    )


def manifest(job: Job, site: Site, placeholder: bool = False) -> str:
    return render_job(request_for(job, site, placeholder), site)
