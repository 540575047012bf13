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
    from huggingface_hub import snapshot_download

    assert weights.hub
    folder = snapshot_download(weights.hub, revision=weights.commit, allow_patterns=MODEL_FILES, ignore_patterns="*/*")
    return Path(folder)
