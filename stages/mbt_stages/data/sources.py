"""Finds the records of an uploaded file or of a hub dataset."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field

from mbt_stages.data.records import Record, as_records, format_of, read_records
from mbt_stages.errors import UserError
from mbt_stages.model import Commit, Repo, Sha256
from mbt_stages.settings import UNKEYED, Settings

FILE_PATTERN = r"^([^/]*[^/.][^/]*/)*[^/]*[^/.][^/]*$"
"""It stays within its repository."""
HubFile = Annotated[str, Field(pattern=FILE_PATTERN)]
FindBlob = Callable[[str], Path]


class Source(Settings):
    """A hub commit or an uploaded file."""

    name: Annotated[str, UNKEYED]
    hub: Repo | None = None
    commit: Commit | None = None
    config: str | None = None
    split: str | None = None
    file: HubFile | None = None
    blob: Sha256 | None = None
    suffix: str | None = None


def _hub_file(source: Source, hub: str, file: str) -> Iterator[Record]:
    from huggingface_hub import errors, hf_hub_download

    try:
        path = hf_hub_download(hub, file, repo_type="dataset", revision=source.commit)
    except (errors.RemoteEntryNotFoundError, ValueError) as error:
        raise UserError(f"{hub} has no file {file}. Check its `file`.") from error
    return read_records(Path(path), format_of(file), f"{hub}/{file}")


def _hub_split(source: Source, hub: str, streaming: bool) -> Iterator[Record]:
    import datasets
    from huggingface_hub import is_offline_mode, snapshot_download

    place = hub
    if is_offline_mode():  # `datasets` would look only in a cache of its own, not where `hf download` puts files
        place = snapshot_download(hub, repo_type="dataset", revision=source.commit, local_files_only=True)
    try:
        builder = datasets.load_dataset_builder(place, source.config, revision=source.commit)
        if builder.name not in ("csv", "json"):
            options = {"split": source.split, "revision": source.commit, "streaming": streaming}
            yield from as_records(enumerate(datasets.load_dataset(place, source.config, **options), 1), hub)
            return
    except (ValueError, datasets.exceptions.DatasetNotFoundError, datasets.exceptions.DataFilesNotFoundError) as error:
        raise UserError(f"{hub} could not be loaded. Check its `config` and `split`: {error}") from error
    # `datasets` would guess these files' types, and read "NA" as missing and "007" as 7.
    splits = {str(name): files for name, files in builder.config.data_files.items()}
    if source.split not in splits:
        raise UserError(f"{hub} has no split '{source.split}'. Name a `file`, or one of: {', '.join(splits)}.")
    for url in splits[source.split]:
        path = Path(datasets.DownloadManager().download(url))
        yield from read_records(path, format_of(url), f"{hub}/{url.rpartition('/')[2]}")


def records_of(source: Source, find_blob: FindBlob, streaming: bool = False) -> Iterator[Record]:
    """`streaming` is for a caller that wants only the first few."""
    if source.blob:
        return read_records(find_blob(source.blob), source.suffix or "", source.name)
    assert source.hub
    return _hub_file(source, source.hub, source.file) if source.file else _hub_split(source, source.hub, streaming)
