"""Asks the hub which commit a branch is at, and how large a model is."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mbt_stages.errors import UserError

RepoKind = Literal["model", "dataset"]
_TIMEOUT_SECONDS = 15


class Pin(BaseModel):
    commit: str
    size: int = 0
    """Bytes of a model's weights."""


def pin_name(kind: RepoKind, repo: str, revision: str) -> str:
    return f"{kind}:{repo}@{revision}"


def _from_hub(kind: RepoKind, repo: str, revision: str) -> Pin:
    import huggingface_hub as hub

    info = hub.HfApi().repo_info(repo, repo_type=kind, revision=revision, timeout=_TIMEOUT_SECONDS)
    assert info.sha
    if not isinstance(info, hub.ModelInfo):
        return Pin(commit=info.sha)
    weights = [
        f.rfilename for f in info.siblings or [] if f.rfilename.endswith(".safetensors") and "/" not in f.rfilename
    ]
    if not weights:
        raise UserError(f"The model {repo} has no .safetensors weights. Choose one that has.")
    # Anyone may list a gated model, so asking for the files is also the check of access.
    urls = [hub.hf_hub_url(repo, name, revision=info.sha) for name in weights]
    return Pin(
        commit=info.sha, size=sum(hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).size or 0 for url in urls)
    )


def _from_cache(kind: RepoKind, repo: str, revision: str) -> Pin | None:
    from huggingface_hub import errors, is_offline_mode, snapshot_download

    if ".." in revision or revision.startswith("/"):  # it names a file in the cache
        return None
    try:
        snapshot = Path(
            snapshot_download(repo, repo_type=kind, revision=revision, allow_patterns=[], local_files_only=True)
        )
    except errors.LocalEntryNotFoundError:
        return None
    size = sum(path.stat().st_size for path in snapshot.glob("*.safetensors"))
    is_usable = size if kind == "model" else is_offline_mode()
    return Pin(commit=snapshot.name, size=size) if is_usable else None


def look_up(kind: RepoKind, repo: str, revision: str) -> Pin:
    import httpx
    from huggingface_hub import errors

    try:
        return _from_hub(kind, repo, revision)
    except errors.GatedRepoError as error:
        raise UserError(f"The {kind} {repo} is gated. Accept its terms on the hub, and provide an HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"The {kind} {repo} has no revision '{revision}'. Check its `revision`.") from error
    except (
        errors.HfHubHTTPError,
        httpx.TransportError,
        errors.OfflineModeIsEnabled,
        errors.HFValidationError,
    ) as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise UserError(
                f"The hub has no {kind} {repo} that may be read from here. Check the name, or provide an HF_TOKEN "
                "if it is private." + (" Write a folder as ./name." if kind == "model" else "")
            ) from error
        if cached := _from_cache(kind, repo, revision):
            return cached
        raise UserError(
            f"The hub cannot be reached, and there is no local copy of the {kind} {repo}. Check the name, the network "
            f"and HF_HUB_OFFLINE, or use a {'folder' if kind == 'model' else '`path`'}."
        ) from error
