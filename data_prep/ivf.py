"""A FAISS IVF-PQ index whose inverted lists stay on disk, so that neither building nor searching it needs them all.

A block of concepts is an ArrayRecord file with a record for each list. FAISS's own on-disk lists have no checksums,
so damage there would give wrong neighbours.
"""

import math
import threading
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import safetensors.numpy
from jaxtyping import Float, Float32, Int64

from data_prep.checksums import require_intact
from data_prep.files import write_atomically
from data_prep.reader import SCAN, ColumnFile, ConceptReader
from data_prep.shards import Column, write_column

CODEBOOK = "codebook.safetensors"
MOST_LISTS = 16_384
PROBES = 64  # lists that a query visits
BLOCK = 1 << 21  # concepts, whose codes a build holds at once
HELD_BYTES = 500_000_000  # of lists. A search holds these, and one block's more
SHORTLIST = 100  # candidates beyond k that the codes pass on, to be ranked by their stored vectors
LISTS_A_READ = 64

Neighbours = tuple[Int64[np.ndarray, "n k"], Float32[np.ndarray, "n k"]]


def unit(vectors: Float[np.ndarray, "n width"]) -> Float32[np.ndarray, "n width"]:
    scaled = np.array(vectors, np.float32, order="C")
    faiss.normalize_L2(scaled)
    return scaled


def sample(reader: ConceptReader, count: int, *, seed: int) -> Float32[np.ndarray, "n width"]:
    ids = np.sort(np.random.default_rng(seed).choice(reader.concepts, min(count, reader.concepts), replace=False))
    vectors = np.empty((len(ids), reader.space.width), np.float32)
    for start in range(0, len(ids), SCAN):
        vectors[start : start + SCAN] = unit(reader.vectors(ids[start : start + SCAN], 1))
    return vectors


def write_codebook(reader: ConceptReader, folder: Path) -> None:
    """Trains the lists' centroids and the product quantiser."""
    width, lists = reader.space.width, min(MOST_LISTS, math.isqrt(reader.concepts))
    index = _untrained(width, lists, next(size for size in range(max(1, width // 8), 0, -1) if width % size == 0))
    index.train(sample(reader, 40 * max(lists, 256), seed=0))  # FAISS asks for 39 points a centroid
    words = faiss.vector_to_array(index.pq.centroids).reshape(index.pq.M, -1)
    arrays = {"centroids": index.quantizer.reconstruct_n(), "words": words}
    write_atomically(folder / CODEBOOK, safetensors.numpy.save(arrays))


def _untrained(width: int, lists: int, code_bytes: int) -> Any:
    # On unit vectors L2 orders as cosine does, and it suits codes of residuals better.
    index: Any = faiss.index_factory(width, f"IVF{lists},PQ{code_bytes}np", faiss.METRIC_L2)
    index.use_precomputed_table = -1  # it would take 1.6 GB at the most lists
    index.nprobe = min(PROBES, lists)
    return index


class InvertedLists:
    """Safe to share among threads. Reading a damaged file is a `UserError`."""

    def __init__(self, reader: ConceptReader, folder: Path, codebook_checksum: str) -> None:
        self._reader, self._folder = reader, folder
        stored = safetensors.numpy.load(require_intact(folder / CODEBOOK, codebook_checksum).read_bytes())
        self._index = _untrained(reader.space.width, len(stored["centroids"]), len(stored["words"]))
        self._index.quantizer.add(stored["centroids"])
        faiss.copy_array_to_vector(stored["words"].ravel(), self._index.pq.centroids)
        self._index.is_trained = True
        self._entry = np.dtype([("id", "<i8"), ("code", "u1", (self._index.code_size,))])
        # A file's name is also its last record, so no block can be read with another codebook, or as another block.
        self.blocks = {
            Column(f"{codebook_checksum[:16]}-{start}-{end}.array_record", 1, "uncompressed"): range(start, end)
            for start, end in pairwise([*range(0, reader.concepts, BLOCK), reader.concepts])
        }
        self._lock = threading.Lock()
        self._held: dict[bool, set[int]] = {}  # the lists that are wholly in memory, under their `training_only`

    def write(self, block: Column, on_progress: Callable[[int], object]) -> None:
        index, ids = self._index, self.blocks[block]
        entries, owners = np.empty(len(ids), self._entry), np.empty(len(ids), np.int32)
        for at in range(0, len(ids), SCAN):
            some, rows = ids[at : at + SCAN], slice(at, at + SCAN)
            vectors = unit(self._reader.vectors(some.start, len(some)))
            owners[rows] = index.quantizer.assign(vectors, 1)[:, 0]
            vectors -= index.quantizer.reconstruct_batch(owners[rows])
            entries["id"][rows], entries["code"][rows] = some, index.pq.compute_codes(vectors)
            on_progress(len(some))
        members = np.split(np.argsort(owners, kind="stable"), np.bincount(owners, minlength=index.nlist).cumsum()[:-1])
        write_column(self._folder, block, (entries[rows].tobytes() for rows in members))

    def search(self, queries: Float32[np.ndarray, "n width"], k: int, *, training_only: bool) -> Neighbours:
        """`queries` are of unit length."""
        distances, visited = self._index.quantizer.search(queries, self._index.nprobe)
        shortlist = faiss.ResultHeap(len(queries), k + SHORTLIST)
        with self._lock:
            for _ in self._fillings(set(visited.ravel().tolist()), training_only):
                shortlist.add_result(*self._index.search_preassigned(queries, shortlist.k, visited, distances))
        shortlist.finalize()
        ids, cosines = shortlist.I, np.full(shortlist.I.shape, -np.inf, np.float32)
        for query, candidates, row in zip(queries, ids, cosines, strict=True):
            row[candidates >= 0] = unit(self._reader.vectors(candidates[candidates >= 0], 1)) @ query
        best = np.argsort(-cosines, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(ids, best, axis=1), np.take_along_axis(cosines, best, axis=1)

    def _fillings(self, lists: set[int], training_only: bool) -> Iterator[None]:
        """Puts each entry of these lists into memory once, in as many turns as it takes. What fits in one stays."""
        held, self._held, fits = self._held.get(training_only, set()), {}, True
        if not held:
            self._empty()
        missing = sorted(lists - held)
        for block in self.blocks if missing else ():
            if self._index.ntotal * self._entry.itemsize > HELD_BYTES:
                yield
                self._empty()
                fits = False
            self._load(block, missing, training_only)
        yield
        if fits:
            self._held = {training_only: held | lists}

    def _load(self, block: Column, lists: list[int], training_only: bool) -> None:
        file = ColumnFile(self._folder, block)
        for start in range(0, len(lists), LISTS_A_READ):
            some = lists[start : start + LISTS_A_READ]
            for number, record in zip(some, file.read(some), strict=True):
                entries = np.frombuffer(record, self._entry)
                if training_only:
                    entries = entries[self._reader.in_training(entries["id"], 1)]
                ids, codes = entries["id"].copy(), entries["code"].copy()
                self._lists.add_entries(number, len(ids), faiss.swig_ptr(ids), faiss.swig_ptr(codes))
                self._index.ntotal += len(ids)

    def _empty(self) -> None:
        """`reset` would keep every list's memory."""
        self._lists = faiss.ArrayInvertedLists(self._index.nlist, self._index.code_size)
        self._index.replace_invlists(self._lists, False)
        self._index.ntotal = 0
