"""`dataset.json`, which says what a data set holds. A data set changes only when this file is replaced."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from data_prep.checksums import digest
from data_prep.errors import UserError
from data_prep.files import read_record, write_record
from data_prep.shards import FORMAT, Shard
from data_prep.space import Space
from data_prep.splits import HELD_OUT, Split, split_named

MANIFEST = "dataset.json"
STATISTICS = "statistics"


@dataclass(frozen=True)
class StoredSource:
    domain: str
    kind: str
    name: str  # the location's last component, for messages
    place: str  # a digest of the full location, which tells an edited source from a new one
    fingerprint: str
    max_concepts: int | None  # as given to the command that added it
    as_: str | None = None  # the one split that takes all of its documents
    sharers: int = 1  # how many sources share what is left of that limit: this one and those after it
    left_out: dict[str, int] = field(default_factory=dict)
    shards: list[Shard] = field(default_factory=list)

    @property
    def given(self) -> Split | None:
        return split_named(self.as_)

    @property
    def is_held_out(self) -> bool:
        return self.given in HELD_OUT

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def concepts(self) -> int:
        return sum(shard.concepts for shard in self.shards)


@dataclass(frozen=True)
class Manifest:
    space: Space
    min_concepts: int
    # What follows is empty until the data set is first complete.
    domains: list[str] = field(default_factory=list)
    sources: list[StoredSource] = field(default_factory=list)
    statistics: dict[str, str] = field(default_factory=dict)  # a checksum for each edition that can still be opened

    @property
    def shards(self) -> list[Shard]:
        return [shard for source in self.sources for shard in source.shards]

    def editions(self) -> list[str]:
        """A name for the first source, for the first two, and so on. Adding a source changes none of them."""
        names = [""]
        for source in self.sources:
            names.append(digest([names[-1], source.domain, [shard.name for shard in source.shards]]))
        return names[1:]

    def files(self, root: Path) -> dict[Path, str]:
        """Every file that readers need, with its checksum."""
        files = {path: expected for shard in self.shards for path, expected in shard.files(root).items()}
        return files | {statistics_path(root, edition): expected for edition, expected in self.statistics.items()}

    def write(self, root: Path) -> None:
        record = asdict(self)
        write_record(root / MANIFEST, record | {"checksum": digest(record)}, version=FORMAT)

    @classmethod
    def read(cls, root: Path) -> "Manifest":
        if not (root / MANIFEST).is_file():
            cause = f"is not a data set: it has no {MANIFEST}" if root.exists() else "does not exist"
            raise UserError(f"{root} {cause}. `vmmoe prepare` makes a data set")
        record = read_record(root / MANIFEST, version=FORMAT, keys=("checksum",))
        if record.pop("checksum") != digest(record):
            raise UserError(f"{root / MANIFEST} is damaged or was edited: restore it, or prepare a new folder")
        record.pop("index", None)  # `prepare` once built it
        record.pop("keyed_share", None)  # format 1 noted the shares that it had held out
        for source in record["sources"]:
            source.pop("held_out_share", None)
        sources = [
            StoredSource(**source | {"shards": [Shard(**shard) for shard in source["shards"]]})
            for source in record["sources"]
        ]
        record.update(space=Space(**record["space"]), sources=sources)
        return cls(**record)


def statistics_path(root: Path, edition: str) -> Path:
    return root / STATISTICS / f"{edition}.safetensors"
