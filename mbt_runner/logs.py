"""Reads the logs that Jobs leave in the store."""

from pydantic import BaseModel

from mbt_runner.experiment import Experiment
from mbt_stages.errors import UserError, suggest
from mbt_stages.store import Store

_LOG_BYTES = 64 * 1024


class LogPart(BaseModel):
    source: str
    text: str
    end: int


def new_logs(store: Store, experiment: Experiment, step: str, read: dict[str, int]) -> list[LogPart]:
    """What is new in the logs of the pods that ran matching steps, oldest Job first. A long log gives its end."""
    steps = experiment.steps.values()
    keys = {found.key for found in steps if step.lower() in found.name.lower() or step == found.key}
    if not keys:
        hint = suggest(step, [found.name for found in steps])
        raise UserError(f"No step of '{experiment.name}' matches '{step}'. {hint}")
    parts = []
    for job in store.jobs():
        for pod in range(job.pods if any(found.key in keys for found in job.steps) else 0):
            log, source = store.log(job.name, pod), f"{job.name}, pod {pod}" if job.pods > 1 else job.name
            if log.exists():
                with log.open("rb") as file:
                    file.seek(read.get(source, max(log.stat().st_size - _LOG_BYTES, 0)))
                    if data := file.read(_LOG_BYTES):
                        parts.append(LogPart(source=source, text=data.decode(errors="replace"), end=file.tell()))
    return parts
