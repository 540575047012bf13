"""Records in the store what MLflow already has, so that nothing is sent twice and nothing is forgotten."""

from pydantic import BaseModel

from mbt_stages.files import read_record, write_record
from mbt_stages.store import Store


class Receipt(BaseModel):
    experiment: str
    run: str


def all_receipts(store: Store) -> set[str]:
    return {path.stem for path in (store.root / "mlflow" / "sent").glob("*.json")}


def read_receipt(store: Store, name: str) -> Receipt | None:
    return read_record(store.root / "mlflow" / "sent" / f"{name}.json", Receipt)


def write_receipt(store: Store, name: str, receipt: Receipt) -> None:
    write_record(store.root / "mlflow" / "sent" / f"{name}.json", receipt)
