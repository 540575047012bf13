"""Finds a step's weights on disk."""

from pathlib import Path

from mbt_stages.model import Weights
from mbt_stages.store import CHECKPOINT, Store

MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
"""What a model needs from the top of its folder. Exports to other formats, often larger, are left behind."""


def locate(weights: Weights, store: Store) -> Path:
    """A Hugging Face folder, downloaded first if need be."""
    if weights.step:
        return store.step(weights.step) / CHECKPOINT
    if weights.files:
        return store.folder_of(weights.files)
    assert weights.hub
    return download(weights.hub, weights.commit)


def download(repo: str, revision: str | None = None) -> Path:
    from huggingface_hub import is_offline_mode, snapshot_download

    # Offline mode alone still asks the hub for a commit's listing, if another user filled the cache.
    folder = snapshot_download(
        repo, revision=revision, allow_patterns=MODEL_FILES, ignore_patterns="*/*", local_files_only=is_offline_mode()
    )
    return Path(folder)
