"""Which of a user's functions a step runs."""

from typing import Annotated

from mbt_stages.model import Sha256
from mbt_stages.settings import UNKEYED, Settings


class Code(Settings):
    file: Annotated[str, UNKEYED]
    blob: Sha256
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.function}"
