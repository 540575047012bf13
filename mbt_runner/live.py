"""What the runner last saw, for `status` and for whoever must not disturb a running Job."""

import time

from pydantic import BaseModel

from mbt_k8s.diagnose import JobState
from mbt_stages.files import read_record
from mbt_stages.store import Store

LIVE = "live.json"
HEARTBEAT_SECONDS, _SILENCE_SECONDS = 5, 30


class Live(BaseModel):
    time: float = 0
    experiments: list[str] = []
    jobs: dict[str, JobState] = {}
    fault: str = ""
    """Why the runner's last round failed."""


def read_live(store: Store) -> Live:
    live = read_record(store.root / LIVE, Live)
    return live if live and time.time() - live.time < _SILENCE_SECONDS else Live()
