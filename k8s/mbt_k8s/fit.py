"""Whether a Job could ever start, by the nodes and quotas that can be seen. Pure."""

from decimal import Decimal

from kubernetes.utils import parse_quantity

from mbt_k8s.obstacles import Object
from mbt_k8s.render import JobRequest
from mbt_k8s.site import Site

_MIB = 2**20


def _asks(job: JobRequest) -> dict[str, int]:
    return {"cpu": job.cpus, "memory": job.memory_mib * _MIB, **({job.pool.resource: job.gpus} if job.pool else {})}


def _shown(resource: str, amount: Decimal | int) -> str:
    return f"{amount / 2**30:.1f} GiB of {resource}" if resource.endswith("memory") else f"{float(amount):g} {resource}"


def _beyond_nodes(job: JobRequest, site: Site, nodes: list[Object]) -> str:
    """A pool with no node at all may yet be scaled up."""
    asks, selector = _asks(job), (job.pool or site.cpu).node_selector
    rooms = [
        {resource: parse_quantity(node["status"]["allocatable"].get(resource, "0")) for resource in asks}
        for node in nodes
        if selector.items() <= node["metadata"].get("labels", {}).items()
    ]
    shortfalls = [
        [(name, room[name]) for name in asks if room[name] < asks[name]] for room in rooms if all(room.values())
    ]
    if not shortfalls or not all(shortfalls):
        return ""
    name, most = min(shortfalls, key=len)[-1]
    cure = "the site's `memoryScale`" if name == "memory" else "the spec's `gpus`, or the pool's `perNode`"
    return f"needs {_shown(name, asks[name])} in one pod, and the nearest node has {_shown(name, most)}. Lower {cure}."


def _beyond_quotas(job: JobRequest, quotas: list[Object]) -> str:
    together = job.pods if job.gang else 1  # replicas can take turns
    asks = _asks(job)
    asks |= {f"requests.{name}": amount for name, amount in asks.items()}
    asks |= {"limits.memory": job.memory_limit_mib * _MIB, "pods": 1}
    for quota in quotas:
        if quota["spec"].get("scopes") or quota["spec"].get("scopeSelector"):
            continue
        for name, hard in quota["spec"].get("hard", {}).items():
            if (needed := asks.get(name, 0) * together) > parse_quantity(hard):
                return (
                    f"needs {_shown(name, needed)}, and the quota '{quota['metadata']['name']}' allows {hard}. "
                    "Have it raised, or lower the spec's `gpus`."
                )
    return ""


def misfit(job: JobRequest, site: Site, nodes: list[Object], quotas: list[Object]) -> str:
    """The rest of a sentence about the Job, or nothing if it may fit."""
    return _beyond_nodes(job, site, nodes) or _beyond_quotas(job, quotas)
