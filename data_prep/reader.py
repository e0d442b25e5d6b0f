"""Reads concepts by id. Ids count through the shards in order."""

import errno
import json
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from jaxtyping import Bool, Float16, Int, Int32, Int64, UInt8, UInt64
from numpy.typing import ArrayLike

from data_prep.checksums import damaged
from data_prep.fingerprints import Fingerprints, found_in
from data_prep.manifest import Manifest
from data_prep.retries import is_transient, retried
from data_prep.shards import FINGERPRINTS, HASHES, TEXTS, VECTORS, Column, Shard, hashed
from data_prep.splits import Split

SCAN = 16_384  # concepts per step of a pass over all of them
REQUESTS = 64  # in flight at once. Their threads wait for the store, so the cores do not limit them
RECORDS_A_READ = 128
NEIGHBOURS = 16  # records that are further apart go in separate requests
# With a buffer, ArrayRecord fetches neighbouring records in one request. It starts no reading ahead of its own.
READER_OPTIONS = "readahead_buffer_size:16M,max_parallelism:0"


@dataclass(frozen=True)
class Documents:
    start: Int64[np.ndarray, " documents"]  # the id of the first concept
    length: Int32[np.ndarray, " documents"]
    domain: Int32[np.ndarray, " documents"]
    split: UInt8[np.ndarray, " documents"]

    def __len__(self) -> int:
        return len(self.start)


class _Read(NamedTuple):
    shard: int
    records: list[int]
    within: Int[np.ndarray, " n"]  # the wanted concepts, in those records laid end to end
    places: slice | Int[np.ndarray, " n"]  # of those concepts, among all that were asked for


def span_ids(starts: Int[np.ndarray, " spans"], lengths: Int[np.ndarray, " spans"]) -> Int64[np.ndarray, " n"]:
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


class ColumnFile:
    """One file, safe to share among threads. It opens when first read, and closes when the last of them lets go."""

    def __init__(self, folder: Path, column: Column) -> None:
        self._path, self._stamp = folder / column.file, column.stamp(folder.name)
        self._reader: ArrayRecordReader | None = None

    def read(self, records: list[int]) -> list[bytes]:
        with suppress(RuntimeError, OSError):  # setting up the retries costs more than a small read
            return self._read(records)
        return retried(self._read)(records)

    def _read(self, records: list[int]) -> list[bytes]:
        try:
            reader = self._reader = self._reader or self._open()
            return reader.read(records)
        except (RuntimeError, IndexError) as error:
            self._reader = None  # a stale handle stays stale
            if "random access support" in str(error):  # all that ArrayRecord says of a seek that failed
                raise OSError(errno.EIO, "cannot seek", str(self._path)) from error
            if is_transient(error):
                raise
            raise damaged(self._path) from error

    def _open(self) -> ArrayRecordReader:
        reader = ArrayRecordReader(str(self._path), READER_OPTIONS, file_reader_buffer_size=32_768)
        if not reader.ok():
            reader.close()  # which alone raises the reason
        records = reader.num_records()
        if not records or reader.read([records - 1]) != [self._stamp]:
            raise damaged(self._path)
        return reader


def shard_fingerprints(root: Path, shard: Shard) -> tuple[Fingerprints, Int64[np.ndarray, " transitions"]]:
    if FINGERPRINTS in shard.checksums:
        stored = shard.table(root, FINGERPRINTS)
    else:  # format 1
        table, blocks = shard.table(root), list(range(-(-shard.concepts // TEXTS.block)))
        texts = chain.from_iterable(map(json.loads, ColumnFile(shard.folder(root), TEXTS).read(blocks)))
        roles = np.repeat(table["role"], np.diff(table["role_start"], append=shard.concepts)).tolist()
        concepts = zip(texts, roles, strict=True)
        stored = hashed([list(islice(concepts, length)) for length in table["length"].tolist()])
    return Fingerprints(stored["keys"], stored["counts"]), stored["transitions"]


@retried
def _documents_of(shard: Shard, root: Path) -> dict[str, np.ndarray]:
    return {name: values for name, values in shard.table(root).items() if name != "digest"}


class ConceptReader:
    """Holds arrays over documents, and reads all else on demand. A span is a first id and a length."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        shards = manifest.shards
        self.space = manifest.space
        self.domains = tuple(manifest.domains)
        self._first = np.cumsum([0, *(shard.concepts for shard in shards)])
        self.concepts = int(self._first[-1])
        lengths, splits, roles, role_starts = [], [], [], []
        with ThreadPoolExecutor(REQUESTS) as pool:
            tables = list(pool.map(lambda shard: _documents_of(shard, root), shards))
        for table, first in zip(tables, self._first, strict=False):
            lengths.append(table["length"])
            splits.append(table["split"])
            roles.append(table["role"])
            role_starts.append(table["role_start"].astype(np.int64) + first)
        length = np.concatenate(lengths)
        sources = [source for source in manifest.sources if source.documents]
        domains = np.array([self.domains.index(source.domain) for source in sources], np.int32)
        domain = np.repeat(domains, [source.documents for source in sources])
        self.documents = Documents(np.cumsum(length, dtype=np.int64) - length, length, domain, np.concatenate(splits))
        self._role, self._role_start = np.concatenate(roles), np.concatenate(role_starts)

        @lru_cache(maxsize=max(8, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 16_384)))
        def open_column(shard: int, column: Column) -> ColumnFile:
            return ColumnFile(shards[shard].folder(root), column)

        self._open = open_column

    def vectors(self, starts: ArrayLike, lengths: ArrayLike) -> Float16[np.ndarray, "n width"]:
        ids = self._ids(starts, lengths)
        return self._filled(np.empty((len(ids), self.space.width), np.float16), VECTORS, ids)

    def roles(self, starts: ArrayLike, lengths: ArrayLike) -> UInt8[np.ndarray, " n"]:
        return self._role[np.searchsorted(self._role_start, self._ids(starts, lengths), side="right") - 1]

    def is_last(self, ids: Int[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        """Of its document."""
        document = np.searchsorted(self.documents.start, ids, side="right") - 1
        return self.documents.start[document] + self.documents.length[document] == ids + 1

    def text_hashes(self, starts: ArrayLike, lengths: ArrayLike) -> UInt64[np.ndarray, " n"]:
        """Equal texts have equal hashes, in every data set."""
        ids = self._ids(starts, lengths)
        return self._filled(np.empty(len(ids), np.uint64), HASHES, ids)

    def texts(self, ids: ArrayLike) -> list[str]:
        ids = self._ids(ids, 1)
        texts = np.empty(len(ids), object)
        for shard, records, within, places in self._reads(TEXTS, ids):
            read = list(chain.from_iterable(map(json.loads, self._open(shard, TEXTS).read(records))))
            texts[places] = [read[index] for index in within.tolist()]
        return texts.tolist()

    def requests(self, out: np.ndarray, column: Column, ids: Int[np.ndarray, " n"]) -> list[Callable[[], None]]:
        """Calls that between them fill `out` with vectors or hashes, each by one sequential read, on any thread."""
        return [partial(self._copy, out, column, read) for read in self._reads(column, ids, NEIGHBOURS)]

    def scan(self) -> Iterator[tuple[int, int]]:
        """Spans of bounded size that cover every concept, in order."""
        return ((start, min(SCAN, self.concepts - start)) for start in range(0, self.concepts, SCAN))

    def in_training(self, starts: ArrayLike, lengths: ArrayLike) -> Bool[np.ndarray, " n"]:
        document = np.searchsorted(self.documents.start, self._ids(starts, lengths), side="right") - 1
        return self.documents.split[document] == Split.TRAIN

    def occurs_in_training(self, hashes: UInt64[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        stored = (self.text_hashes(*span)[self.in_training(*span)] for span in self.scan())
        return found_in(np.asarray(hashes, np.uint64), stored)

    def _ids(self, starts: ArrayLike, lengths: ArrayLike) -> Int64[np.ndarray, " n"]:
        first, length = map(np.ravel, np.broadcast_arrays(np.asarray(starts, np.int64), np.asarray(lengths, np.int64)))
        ids = span_ids(first, length)
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.concepts:
            raise IndexError(f"concept ids run from 0 to {self.concepts - 1}, not from {ids.min()} to {ids.max()}")
        return ids

    def _filled(self, out: np.ndarray, column: Column, ids: Int[np.ndarray, " n"]) -> np.ndarray:
        for read in self._reads(column, ids):
            self._copy(out, column, read)
        return out

    def _copy(self, out: np.ndarray, column: Column, read: _Read) -> None:
        content = b"".join(self._open(read.shard, column).read(read.records))
        values = np.frombuffer(content, out.dtype.newbyteorder("<")).reshape(-1, *out.shape[1:])
        if isinstance(read.places, slice):
            values.take(read.within, 0, out[read.places], "clip")  # the default mode copies twice
        else:
            out[read.places] = values[read.within]

    def _reads(self, column: Column, ids: Int[np.ndarray, " n"], widest_gap: float = np.inf) -> Iterator[_Read]:
        """Each record that holds some of `ids` once, in stored order."""
        order = None if (ids[1:] >= ids[:-1]).all() else ids.argsort()
        ids = ids if order is None else ids[order]
        edges = ids.searchsorted(self._first)
        for shard in np.flatnonzero(np.diff(edges)).tolist():
            own = ids[edges[shard] : edges[shard + 1]] - self._first[shard]
            record = own // column.block
            firsts = np.flatnonzero(np.concatenate([[True], record[1:] != record[:-1], [True]]))
            records = record[firsts[:-1]]
            within = own + np.repeat((np.arange(len(records)) - records) * column.block, np.diff(firsts))
            runs = pairwise([0, *np.flatnonzero(np.diff(records) > widest_gap) + 1, len(records)])
            for begin, end in pairwise([*(n for run in runs for n in range(*run, RECORDS_A_READ)), len(records)]):
                places = slice(edges[shard] + firsts[begin], edges[shard] + firsts[end])
                wanted = within[firsts[begin] : firsts[end]] - begin * column.block
                yield _Read(shard, records[begin:end].tolist(), wanted, places if order is None else order[places])
