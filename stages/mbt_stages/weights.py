"""Finds a step's weights on disk."""

from collections.abc import Iterable
from pathlib import Path

from mbt_stages.errors import UserError
from mbt_stages.model import Weights
from mbt_stages.settings import digest
from mbt_stages.store import CHECKPOINT, Store

MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
"""What a model needs from the top of its folder. Exports to other formats, often larger, are left behind."""
CODE_FILES = "*.py"


def download_key(weights: Weights) -> str:
    """Of the step that copies a hub model into the store."""
    return f"download-{digest(weights.hub, weights.commit)}"


def locate(weights: Weights, store: Store) -> Path:
    """A Hugging Face folder. A hub model that the store lacks comes through the Hugging Face cache."""
    if weights.step:
        return store.step(weights.step) / CHECKPOINT
    if weights.files:
        return store.folder_of(weights.files)
    assert weights.hub
    stored = store.step(download_key(weights)) / CHECKPOINT
    return stored if stored.exists() else download(weights.hub, weights.commit)


def download(repo: str, revision: str | None = None, into: Path | None = None, but: Iterable[str] = ()) -> Path:
    from huggingface_hub import errors, is_offline_mode, snapshot_download

    try:
        folder = snapshot_download(
            repo,
            revision=revision,
            local_dir=into,
            allow_patterns=[*MODEL_FILES, CODE_FILES],
            ignore_patterns=["*/*", *but],
            # Offline mode alone still asks the hub for a commit's listing, if another user filled the cache.
            local_files_only=is_offline_mode() and not into,
        )
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise UserError(
            f"The hub no longer gives out {repo} at {revision}. Check the hub token, or run `mbt-run apply --update`."
        ) from error
    return Path(folder)
