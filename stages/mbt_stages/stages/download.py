"""Copies a hub model into the store, so that no Job waits for the hub while it holds a GPU."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Annotated

from mbt_stages.attempt import Attempt, Stage
from mbt_stages.model import Commit, Repo
from mbt_stages.settings import UNKEYED, Settings
from mbt_stages.store import CHECKPOINT
from mbt_stages.volume import bytes_in
from mbt_stages.weights import download
from mbt_stages.work import Summary

_MIB = 2**20


class Download(Settings):
    hub: Repo
    commit: Commit
    size: Annotated[int, UNKEYED]


def run(settings: Download, attempt: Attempt) -> Summary:
    target = attempt.output / CHECKPOINT
    # The hub's client moves a file into place once it is whole.
    whole = {path.name: path for path in attempt.left_behind(f"output/{CHECKPOINT}/*") if path.is_file()}
    target.mkdir()
    for name, path in whole.items():
        (target / name).hardlink_to(path)
    with ThreadPoolExecutor(1) as pool:
        fetching, total = pool.submit(download, settings.hub, settings.commit, target, whole), settings.size // _MIB
        reported = None
        while wait([fetching], timeout=1).not_done:
            if reported != (reported := bytes_in(target) // _MIB):  # or a hung download would pass for a working one
                attempt.progress(min(reported, total), total)
        fetching.result()
    shutil.rmtree(target / ".cache", ignore_errors=True)
    return Summary(rows=0, metrics={"bytes": bytes_in(target)})


STAGE = Stage("download", 1, "preparation", Download, run)
