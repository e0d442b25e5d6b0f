"""Nearest concepts by cosine, through FAISS: exact on a small data set, compressed and approximate on a large one."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import faiss
import filelock
import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from data_prep.checksums import checksum, is_intact
from data_prep.errors import UserError
from data_prep.files import LOCK
from data_prep.index_files import Receipt
from data_prep.ivf import CODEBOOK, InvertedLists, Neighbours, sample, unit, write_codebook
from data_prep.reader import ConceptReader

__all__ = ["CompressedIndex", "ExactIndex", "unit"]

RECALL_QUERIES = 200

log = logging.getLogger(__name__)


class ExactIndex:
    """Read from the shards into memory. A stored copy would be as large as they are."""

    def __init__(self, reader: ConceptReader) -> None:
        index: Any = faiss.index_factory(reader.space.width, "SQfp16", faiss.METRIC_INNER_PRODUCT)
        index.codes.resize(reader.concepts * index.code_size)
        codes = faiss.rev_swig_ptr(index.codes.data(), index.codes.size()).reshape(reader.concepts, -1)
        for start, length in reader.scan():
            vectors = reader.vectors(start, length)  # in float16, as the codes are
            lengths = np.linalg.norm(vectors[::64].astype(np.float32), axis=1)  # imported ones may be only near 1
            is_unit = reader.space.normalized and np.allclose(lengths, 1, atol=5e-4)
            codes[start : start + length] = vectors.view(np.uint8) if is_unit else index.sa_encode(unit(vectors))
        index.ntotal = reader.concepts
        self._index = index
        self._training = np.packbits(reader.in_training(0, reader.concepts), bitorder="little")

    def search(self, queries: Float[np.ndarray, "n width"], k: int, *, training_only: bool) -> Neighbours:
        selector = faiss.IDSelectorBitmap(self._training) if training_only else None  # type: ignore[call-arg, arg-type]
        only = faiss.SearchParameters(sel=selector)  # type: ignore[call-arg]
        cosines, ids = self._index.search(unit(queries), k, params=only)
        return ids, np.where(ids < 0, np.float32(-np.inf), cosines.clip(-1, 1))  # float16 can round past 1


class CompressedIndex:
    """Uses a sound index in any of `places`. Failing that, it builds or repairs one in the first that is writable."""

    def __init__(self, reader: ConceptReader, places: Sequence[Path]) -> None:
        self._reader, self._places = reader, places
        self._lists: InvertedLists | None = None

    def search(self, queries: Float[np.ndarray, "n width"], k: int, *, training_only: bool) -> Neighbours:
        for place in self._places:
            try:
                if lists := self._lists or _finished(self._reader, place):
                    self._lists = lists
                    return lists.search(unit(queries), k, training_only=training_only)
            except UserError:  # if it is a shard that is damaged, what follows will say so
                self._lists = None
        self._lists = lists = _build(self._reader, _first_writable(self._places))
        return lists.search(unit(queries), k, training_only=training_only)


def _finished(reader: ConceptReader, folder: Path) -> InvertedLists | None:
    receipt = Receipt.read(folder)
    return None if receipt.recall_at_10 is None else InvertedLists(reader, folder, receipt.checksums.get(CODEBOOK, ""))


def _first_writable(places: Sequence[Path]) -> Path:
    for folder in places:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
            return folder
    raise UserError(
        f"cannot write the index to {' or '.join(map(str, places))}: set XDG_CACHE_HOME to a folder of yours"
    )


def _build(reader: ConceptReader, folder: Path) -> InvertedLists:
    """Writes whatever is missing or damaged, so it also resumes and repairs. A second process waits for the first."""
    log.info("Building the index of %s concepts in %s, for this search and later ones", f"{reader.concepts:,}", folder)
    with filelock.FileLock(folder / LOCK):
        before = Receipt.read(folder)
        sound = {name: expected for name, expected in before.checksums.items() if is_intact(folder / name, expected)}
        receipt = Receipt(sound, before.recall_at_10 if sound == before.checksums else None)

        def note(name: str) -> None:
            receipt.checksums[name] = checksum(folder / name)
            receipt.write(folder)

        if CODEBOOK not in sound:
            write_codebook(reader, folder)
            note(CODEBOOK)
        lists = InvertedLists(reader, folder, receipt.checksums[CODEBOOK])
        missing = {block: len(ids) for block, ids in lists.blocks.items() if block.file not in sound}
        with tqdm(total=sum(missing.values()), desc="index", unit=" concepts", unit_scale=True, delay=2) as bar:
            for block in missing:
                lists.write(block, bar.update)
                note(block.file)
        for leftover in set(folder.glob("*.array_record")) - {folder / block.file for block in lists.blocks}:
            leftover.unlink()  # of another codebook
        if receipt.recall_at_10 is None:
            receipt.recall_at_10 = _recall(lists, reader, k=10)
            receipt.write(folder)
        return lists


def _recall(lists: InvertedLists, reader: ConceptReader, *, k: int) -> float:
    """The share of a stored concept's k true neighbours, itself apart, that a search finds."""
    queries = sample(reader, RECALL_QUERIES, seed=1)
    best = np.full((len(queries), k + 1), -np.inf, np.float32)
    for span in reader.scan():
        cosines = np.hstack([best, queries @ unit(reader.vectors(*span)).T])
        best = np.partition(cosines, -k - 1, axis=1)[:, -k - 1 :]
    _, found = lists.search(queries, k + 1, training_only=False)
    # By cosine and not by id, since a repeated text has many equally near copies.
    return float(np.mean(found[:, 1:] >= best.min(axis=1, keepdims=True) - 1e-6))
