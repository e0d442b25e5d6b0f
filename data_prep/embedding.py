"""Turns a chunk into its shard. It embeds batch by batch, keeping each batch on disk so that a kill loses only one."""

import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.checksums import digest
from data_prep.chunks import Chunk, Concepts
from data_prep.document import Document
from data_prep.embedded import in_batches, require_in_space
from data_prep.errors import UserError
from data_prep.files import sole_writer, write_atomically
from data_prep.progress import Progress
from data_prep.shards import Batch, Shard, finished_shard, write_shard
from data_prep.space import CountsUnknown, Encoder

# A whole number of blocks. Fixed and not timed, because a vector's rounding depends on the others in its batch.
BATCH = 2048
BATCH_SUFFIX = ".batch"


@dataclass(frozen=True)
class Embedder:
    encoder: Encoder
    split: Callable[[Document, Encoder], Concepts]
    min_concepts: int
    work: Path
    progress: Progress

    def write(self, folder: Path, chunk: Chunk) -> Shard:
        with sole_writer(folder):
            if shard := finished_shard(folder):  # by another part, just now
                self.progress.skip(chunk.size)
                return shard
            content = chunk.content(lambda document: self.split(document, self.encoder), self.min_concepts)
            if content.embedded:
                require_in_space(content.embedded, self.encoder)
                self.progress.skip(chunk.size)
                return write_shard(folder, content, map(Batch, in_batches(content.embedded, BATCH)))
            texts = content.texts()
            self.progress.begin_shard(chunk.size, len(texts))
            embedding = Embedding(texts, self.encoder, self.work)
            shard = write_shard(folder, content, embedding.batches(self.progress))
            embedding.discard()
            return shard


class Embedding:
    def __init__(self, texts: Sequence[str], encoder: Encoder, work: Path) -> None:
        self._encoder = encoder
        self._row = np.dtype([("vector", "<f2", (encoder.space.width,)), ("counts", "<u4", (2,))])
        batches = [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]
        layout = [repr(encoder.space), self._row.descr]
        self._batches = [(batch, work / (digest([layout, batch]) + BATCH_SUFFIX)) for batch in batches]

    def batches(self, progress: Progress) -> Iterator[Batch]:
        for texts, path in self._batches:
            try:
                # Level 0 compresses nothing, and adds a checksum.
                rows = np.frombuffer(zlib.decompress(path.read_bytes()), self._row)
                progress.recall(len(texts))
            except (FileNotFoundError, zlib.error):
                progress.announce()
                began = time.monotonic()
                rows = self._embed(texts)
                progress.embedded(len(texts), time.monotonic() - began)
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, zlib.compress(rows.tobytes(), level=0))
            yield Batch(np.ascontiguousarray(rows["vector"]), *rows["counts"].sum(axis=0).tolist())

    def discard(self) -> None:
        for _, path in self._batches:
            path.unlink(missing_ok=True)

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        place = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        rows = np.zeros(len(place), self._row)
        with np.errstate(over="ignore"):
            if isinstance(self._encoder, CountsUnknown):
                rows["vector"], rows["counts"] = self._encoder.encode_and_count(list(place))
            else:
                rows["vector"] = self._encoder.encode(list(place))
        rows = rows[[place[text] for text in texts]]
        if not (finite := np.isfinite(rows["vector"]).all(axis=1)).all():
            raise UserError(
                f"{self._encoder.space.encoder} gave a vector that is not finite, or is too large for float16, "
                f"for {texts[int(finite.argmin())][:80]!r}"
            )
        return rows
