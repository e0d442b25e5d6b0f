"""Which kind of index a data set gets, and where a compressed one lies. Importing this does not load FAISS.

An index is a cache: it follows from the shards of one edition, the manifest does not list it, and it may be deleted.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from data_prep.errors import UserError
from data_prep.files import read_record, user_cache, write_record

INDEX = "index"
RECEIPT, FORMAT = "index.json", 1
EXACT_LIMIT = 500_000  # concepts


@dataclass
class Receipt:
    """How far a build has come."""

    checksums: dict[str, str] = field(default_factory=dict)
    recall_at_10: float | None = None  # measured last, so it marks the end

    @classmethod
    def read(cls, folder: Path) -> "Receipt":
        """An absent or damaged one is empty."""
        try:
            return cls(**read_record(folder / RECEIPT, version=FORMAT))
        except (FileNotFoundError, NotADirectoryError, PermissionError, UserError, TypeError):
            return cls()

    def write(self, folder: Path) -> None:
        write_record(folder / RECEIPT, asdict(self), version=FORMAT)


def is_exact(concepts: int) -> bool:
    return concepts <= EXACT_LIMIT


def places(root: Path, edition: str) -> list[Path]:
    """In the data set, or else, where that is read-only, in the user's cache."""
    return [root / INDEX / edition, user_cache() / INDEX / edition]


def describe_index(root: Path, edition: str, concepts: int) -> dict[str, Any]:
    if is_exact(concepts):
        return {"kind": "exact"}
    for folder in places(root, edition):
        if (recall := Receipt.read(folder).recall_at_10) is not None:
            return {"kind": "ivf-pq", "recall_at_10": recall}
    return {"kind": "ivf-pq"}
