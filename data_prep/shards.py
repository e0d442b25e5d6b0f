"""A shard: a folder of whole documents, named for the text that it was made from."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from array_record.python.array_record_module import ArrayRecordWriter
from jaxtyping import Float16

from data_prep.checksums import checksum, hash64, is_intact, require_intact
from data_prep.document import Role
from data_prep.embedded import EmbeddedDocument
from data_prep.errors import UserError
from data_prep.files import PARTIAL, read_record, write_atomically, write_record
from data_prep.fingerprints import Fingerprints, transitions, whole_text
from data_prep.splits import Split

FORMAT = 2
SHARDS = "shards"
RECEIPT = "shard.json"
TABLE, FINGERPRINTS = "documents.safetensors", "fingerprints.safetensors"


@dataclass(frozen=True)
class Column:
    """An ArrayRecord file with one value per concept, `block` to a record."""

    file: str
    block: int
    compression: str

    def stamp(self, shard: str) -> bytes:
        """The last record. ArrayRecord checksums each record, but cannot tell that a whole file is the wrong one."""
        return f"{shard}/{self.file}".encode()


VECTORS = Column("vectors.array_record", 32, "uncompressed")
HASHES = Column("hashes.array_record", 512, "uncompressed")
TEXTS = Column("texts.array_record", 32, "zstd")


@dataclass(frozen=True)
class Shard:
    name: str
    documents: int
    concepts: int
    left_out: dict[str, int]
    checksums: dict[str, str]
    tokens: int = 0  # stays 0 where they were not counted
    unknown_tokens: int = 0
    without_text: int = 0  # concepts that came as vectors alone

    def folder(self, root: Path) -> Path:
        return root / SHARDS / self.name

    def files(self, root: Path) -> dict[Path, str]:
        return {self.folder(root) / file: expected for file, expected in self.checksums.items()}

    def is_intact(self, root: Path) -> bool:
        return all(is_intact(*file) for file in self.files(root).items())

    def table(self, root: Path, file: str = TABLE) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(require_intact(self.folder(root) / file, self.checksums[file]).read_bytes())


class Batch(NamedTuple):
    vectors: Float16[np.ndarray, "n width"]
    tokens: int = 0
    unknown_tokens: int = 0


@dataclass(frozen=True)
class Content:
    """All that a shard holds before anything is embedded."""

    documents: list[tuple[Split, list[tuple[str, Role]]]]
    digests: list[bytes]  # of every document read, stored or too short: a source added later looks here for repeats
    left_out: dict[str, int]
    embedded: list[EmbeddedDocument] = field(default_factory=list)  # all of the documents, or none

    def texts(self) -> list[str]:
        return [text for _, concepts in self.documents for text, _ in concepts]

    def table(self) -> dict[str, np.ndarray]:
        roles = np.array([role for _, concepts in self.documents for _, role in concepts], np.uint8)
        changes = np.flatnonzero(np.diff(roles.astype(int), prepend=-1))
        return {
            "length": np.array([len(concepts) for _, concepts in self.documents], np.int32),
            "split": np.array([split for split, _ in self.documents], np.uint8),
            "role_start": changes.astype(np.int32),
            "role": roles[changes],
            "digest": np.frombuffer(b"".join(self.digests), np.uint8).reshape(len(self.digests), -1),
        }


def hashed(documents: Sequence[Sequence[tuple[str, Role]]]) -> dict[str, np.ndarray]:
    """What `FINGERPRINTS` holds."""
    steps = np.fromiter(chain.from_iterable(transitions(text for text, _ in own) for own in documents), np.int64)
    return Fingerprints.of(map(whole_text, documents))._asdict() | {"transitions": steps}


def finished_shard(folder: Path) -> Shard | None:
    """The shard in `folder`, if all of it is there and undamaged."""
    try:
        shard = Shard(**read_record(folder / RECEIPT, version=FORMAT))
    except (FileNotFoundError, UserError, TypeError):
        return None
    return shard if shard.name == folder.name and shard.is_intact(folder.parents[1]) else None


def write_shard(folder: Path, content: Content, batches: Iterable[Batch]) -> Shard:
    """Every batch but the last holds whole blocks. The receipt, written last, marks the end."""
    texts, tokens, unknown = content.texts(), 0, 0

    def vector_records() -> Iterator[bytes]:
        nonlocal tokens, unknown
        for batch in batches:
            tokens, unknown = tokens + batch.tokens, unknown + batch.unknown_tokens
            yield from (block.tobytes() for block in _blocks(batch.vectors, VECTORS))

    hashes = np.array([hash64(text.encode()) for text in texts], "<u8")
    write_column(folder, VECTORS, vector_records())
    write_column(folder, HASHES, (block.tobytes() for block in _blocks(hashes, HASHES)))
    write_column(folder, TEXTS, (json.dumps(block, ensure_ascii=False).encode() for block in _blocks(texts, TEXTS)))
    write_atomically(folder / TABLE, safetensors.numpy.save(content.table()))
    write_atomically(folder / FINGERPRINTS, safetensors.numpy.save(hashed([own for _, own in content.documents])))
    checksums = {file: checksum(folder / file) for file in (VECTORS.file, HASHES.file, TEXTS.file, TABLE, FINGERPRINTS)}
    textless = sum(len(document.vectors) for document in content.embedded if not document.has_text)
    shard = Shard(
        folder.name, len(content.documents), len(texts), content.left_out, checksums, tokens, unknown, textless
    )
    write_record(folder / RECEIPT, asdict(shard), version=FORMAT)
    return shard


def _blocks(values: Sequence[str] | np.ndarray, column: Column) -> Iterator:
    return (values[start : start + column.block] for start in range(0, len(values), column.block))


def write_column(folder: Path, column: Column, records: Iterable[bytes]) -> None:
    partial = folder / (column.file + PARTIAL)
    writer = ArrayRecordWriter(str(partial), f"group_size:1,{column.compression}")
    for record in chain(records, [column.stamp(folder.name)]):
        _as_os_error(partial, writer.write, record)
    _as_os_error(partial, writer.close)
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(folder / column.file)


def _as_os_error(path: Path, step: Callable[..., None], *arguments: bytes) -> None:
    """ArrayRecord reports a full disk as a `RuntimeError`."""
    try:
        step(*arguments)
    except RuntimeError as error:
        raise OSError(f"cannot write {path}: {error}") from error
