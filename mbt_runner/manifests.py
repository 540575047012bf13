"""Describes a Job to the Kubernetes templates."""

from mbt_k8s.render import JobRequest, render_job
from mbt_k8s.site import Site
from mbt_runner.capacity import host_resources
from mbt_stages.tracking import SERVER_VARIABLE
from mbt_stages.work import Job

_NAMED_STEPS = 100


def manifest(job: Job, site: Site, placeholder: bool = False) -> str:
    cpus, memory_gib = host_resources(job, site.gpu.memory_gib)
    annotations = {"mbt-runner/steps": ", ".join(step.name for step in job.steps[:_NAMED_STEPS])}
    if job.model:
        annotations["mbt-runner/model"] = job.model.weights.name
    if placeholder:
        annotations["mbt-runner/placeholder"] = (
            "Hub commits were not looked up. The name's hash is a placeholder, and sizes are guessed from model names."
        )
    request = JobRequest(
        name=job.name,
        command=["mbt-stage", site.store_path, job.name],
        gpus=job.gpus,
        cpus=cpus,
        memory_gib=memory_gib,
        annotations=annotations,
        env={SERVER_VARIABLE: site.mlflow_url, "HF_HOME": f"{site.store_path}/hub", "PYTHONUNBUFFERED": "1"},
    )
    return render_job(request, site)
