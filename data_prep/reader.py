"""Reads concepts by id. Ids count through the shards in order."""

import json
import resource
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from jaxtyping import Bool, Float16, Int, Int32, Int64, UInt8, UInt64
from numpy.typing import ArrayLike

from data_prep.checksums import damaged
from data_prep.fingerprints import Fingerprints, found_in
from data_prep.manifest import Manifest
from data_prep.shards import FINGERPRINTS, HASHES, TEXTS, VECTORS, Column, Shard, hashed
from data_prep.splits import Split

SCAN = 16_384  # concepts per step of a pass over all of them
RECORDS_A_READ = 32
RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"


@dataclass(frozen=True)
class Documents:
    start: Int64[np.ndarray, " documents"]  # the id of the first concept
    length: Int32[np.ndarray, " documents"]
    domain: Int32[np.ndarray, " documents"]
    split: UInt8[np.ndarray, " documents"]

    def __len__(self) -> int:
        return len(self.start)


class ColumnFile:
    """One open file, safe to share among threads. It closes when the last of them lets go."""

    def __init__(self, folder: Path, column: Column) -> None:
        self._path = folder / column.file
        self._lock = threading.Lock()
        try:
            self._reader = ArrayRecordReader(str(self._path), RANDOM_ACCESS, file_reader_buffer_size=32_768)
            records = self._reader.num_records()
        except RuntimeError as error:
            raise damaged(self._path) from error
        if not records or self.read([records - 1]) != [column.stamp(folder.name)]:
            raise damaged(self._path)

    def read(self, records: list[int]) -> list[bytes]:
        try:
            with self._lock:
                return self._reader.read(records)
        except (RuntimeError, IndexError) as error:
            raise damaged(self._path) from error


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


class ConceptReader:
    """Holds arrays over documents, and reads all else on demand. A span is a first id and a length."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        shards = manifest.shards
        self.space = manifest.space
        self.domains = tuple(manifest.domains)
        self._first = np.cumsum([0, *(shard.concepts for shard in shards)])
        self.concepts = int(self._first[-1])
        lengths, splits, roles, role_starts = [], [], [], []
        for shard, first in zip(shards, self._first, strict=False):
            table = shard.table(root)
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
        vectors = np.empty((len(ids), self.space.width), np.float16)
        for target, record, within in self._runs(VECTORS, ids):
            vectors[target] = np.frombuffer(record, "<f2").reshape(-1, self.space.width)[within]
        return vectors

    def roles(self, starts: ArrayLike, lengths: ArrayLike) -> UInt8[np.ndarray, " n"]:
        return self._role[np.searchsorted(self._role_start, self._ids(starts, lengths), side="right") - 1]

    def text_hashes(self, starts: ArrayLike, lengths: ArrayLike) -> UInt64[np.ndarray, " n"]:
        """Equal texts have equal hashes, in every data set."""
        ids = self._ids(starts, lengths)
        hashes = np.empty(len(ids), np.uint64)
        for target, record, within in self._runs(HASHES, ids):
            hashes[target] = np.frombuffer(record, "<u8")[within]
        return hashes

    def texts(self, ids: ArrayLike) -> list[str]:
        ids = self._ids(ids, 1)
        texts = [""] * len(ids)
        for target, record, within in self._runs(TEXTS, ids):
            texts[target] = json.loads(record)[within]
        return texts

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
        ids = np.repeat(first - (np.cumsum(length) - length), length) + np.arange(length.sum())
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.concepts:
            raise IndexError(f"concept ids run from 0 to {self.concepts - 1}, not from {ids.min()} to {ids.max()}")
        return ids

    def _runs(self, column: Column, ids: Int[np.ndarray, " n"]) -> Iterator[tuple[slice, bytes, slice]]:
        """For each run of consecutive ids in one record: its place in `ids`, the record, and its place in that."""
        shard = np.searchsorted(self._first, ids, side="right") - 1
        record, offset = np.divmod(ids - self._first[shard], column.block)
        begins = np.flatnonzero((np.diff(ids, prepend=-2) != 1) | (offset == 0))
        runs = np.stack(
            [shard[begins], record[begins], offset[begins], begins, np.diff(begins, append=len(ids))], axis=1
        )
        # A few records at a time: enough to let another thread run meanwhile, and few enough to stay in cache.
        for number, in_shard in groupby(sorted(runs.tolist()), key=lambda run: run[0]):
            while some := list(islice(in_shard, RECORDS_A_READ)):
                blocks = list(dict.fromkeys(run[1] for run in some))
                content = dict(zip(blocks, self._open(number, column).read(blocks), strict=True))
                for _, block, skip, begin, length in some:
                    yield slice(begin, begin + length), content[block], slice(skip, skip + length)
