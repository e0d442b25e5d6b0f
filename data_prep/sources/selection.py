"""Which files and rows `split=` chooses, where a folder such as `split=train` or a `split` column marks them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from data_prep.document import LeftOut
from data_prep.errors import UserError
from data_prep.sources.row import Row

SPLIT = "split"
HELD_OUT = ("test", "validation", "valid", "val", "dev", "tst")  # the last is ATOMIC's
NAMED = 10  # splits in a message


class Selection:
    """One pass over a source. With no split named, it takes all that is not marked as held out."""

    def __init__(self, split: str | None) -> None:
        self.split = split.strip().lower() if split else None
        self._is_found = False
        self._others: set[str] = set()
        self._left_out = Counter[LeftOut]()

    def wants(self, path: Path, *, has_rows: bool) -> bool:
        """Outside a partition, a file's rows may still have marks of their own."""
        mark = partition(path)
        return (has_rows and not mark) or self._takes(mark, "file", path)

    def rows(self, rows: Iterable[Row], path: Path) -> Iterator[Row]:
        """Those to read, of a file that is wanted."""
        of_file = partition(path)
        return (row for row in rows if self._takes(row.label(SPLIT).lower() or of_file, "row", path))

    def left_out(self) -> Iterator[LeftOut]:
        """What has been passed over since the last call."""
        yield from self._left_out.elements()
        self._left_out.clear()

    def check(self, location: str) -> None:
        """After the last row."""
        if self.split is None or self._is_found:
            return
        if self._others:
            others = ", ".join(f"{mark:.40}" for mark in sorted(self._others))
            raise UserError(f"nothing in {location} is marked as split={self.split}; its splits include {others}")
        raise UserError(
            f'{location} has no filled "{SPLIT}" column and no folder such as split={self.split}/, so '
            f",split={self.split} has nothing to choose by: leave it out"
        )

    def _takes(self, mark: str, what: str, path: Path) -> bool:
        if self.split is None and mark in HELD_OUT:
            self._left_out[LeftOut(f"{what} marked as held out; read it with ,split={mark}", str(path))] += 1
            return False
        if self.split in (None, mark):
            self._is_found = True
            return True
        if mark and len(self._others) < NAMED:
            self._others.add(mark)
        self._left_out[LeftOut(f"{what} outside split={self.split}", str(path))] += 1
        return False


def partition(path: Path) -> str:
    """The split that the nearest folder such as `split=train` names, as Hive, Spark and Arrow write them."""
    folders = (part.lower().partition("=") for part in reversed(path.parts[:-1]))
    return next((mark for name, _, mark in folders if name == SPLIT and mark), "")
