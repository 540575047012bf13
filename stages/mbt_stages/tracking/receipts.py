"""Records in the store what MLflow already has, so that nothing is sent twice and nothing is forgotten."""

import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from mbt_stages.files import read_record, write_record
from mbt_stages.settings import digest
from mbt_stages.store import Store
from mbt_stages.tracking import DATABASE_VARIABLE


class Receipt(BaseModel):
    experiment: str
    run: str


def artifact_root(store: Store) -> Path:
    return store.root / "mlflow" / "artifacts"


def _folder(store: Store) -> Path:
    return store.root / "mlflow" / "sent" / digest(os.environ.get(DATABASE_VARIABLE))


def all_receipts(store: Store) -> set[str]:
    return {path.stem for path in _folder(store).glob("*.json")}


def read_receipt(store: Store, name: str) -> Receipt | None:
    return read_record(_folder(store) / f"{name}.json", Receipt)


def write_receipt(store: Store, name: str, receipt: Receipt) -> None:
    write_record(_folder(store) / f"{name}.json", receipt)


def void_receipts(store: Store, key: str) -> None:
    """For a step, or attempts, being removed. Made again it may differ, so it and its cells then get new runs."""
    for folder in _folder(store).parent.glob("*"):
        receipt, mark = folder / f"{key}.json", folder / f"{key}.{time.time_ns()}.void"
        if receipt.exists():
            receipt.rename(mark)
        else:
            with suppress(OSError):  # a full store must still be freed
                mark.touch()


def times_voided(store: Store) -> Counter[str]:
    return Counter(path.name.partition(".")[0] for path in _folder(store).glob("*.void"))
