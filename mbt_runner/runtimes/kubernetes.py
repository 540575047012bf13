"""Runs Jobs on the cluster."""

from mbt_k8s.diagnose import JobState
from mbt_k8s.errors import RefusedError
from mbt_k8s.jobs import Jobs
from mbt_k8s.site import Site
from mbt_runner.capacity import Capacity
from mbt_runner.manifests import manifest
from mbt_stages.errors import UserError
from mbt_stages.settings import digest
from mbt_stages.work import Job


class KubernetesRuntime:
    def __init__(self, jobs: Jobs, site: Site) -> None:
        self._jobs, self._site = jobs, site
        self.capacity, self.prefix = Capacity(gpu_pools=site.pools), site.release
        self.revision, self.stall_seconds = digest(site.model_dump()), 60 * site.stall_minutes

    def observe(self) -> dict[str, JobState]:
        return self._jobs.states()

    def start(self, job: Job) -> None:
        try:
            self._jobs.submit(manifest(job, self._site))
        except RefusedError as error:
            raise UserError(f"The cluster refused its Job: {error}. Check the chart's values.") from error

    def remove(self, name: str) -> bool:
        self._jobs.delete(name)
        return False
