"""Cuts a source's stream of documents into chunks, each the text of one shard.

Every part walks the whole stream and so finds the same chunks, but splits and embeds only its own.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace

from data_prep.checksums import digest
from data_prep.document import Document, LeftOut, Passage, Role
from data_prep.embedded import EmbeddedDocument, digest_vectors
from data_prep.manifest import Manifest, StoredSource
from data_prep.shards import FORMAT, Content
from data_prep.splits import Split, Splitter, scratch_table

# In characters. Chunks grow with their source: a small one still spreads over parts, and a large one has few files.
SMALLEST, LARGEST, GROWTH = 1 << 20, 32 << 20, 8

DUPLICATE = "duplicate document"
TOO_SHORT = "shorter than --min-concepts"
PAST_LIMIT = "past --max-concepts"
CUT_SHORT = "end of a document past --max-concepts"

Concepts = list[tuple[str, Role]]


class Seen:
    """A set of digests."""

    def __init__(self) -> None:
        self._database = scratch_table("digest BLOB PRIMARY KEY")

    def add(self, key: bytes) -> bool:
        """Whether `key` is new."""
        return self._database.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,)).rowcount == 1

    def close(self) -> None:
        self._database.close()


@dataclass(frozen=True)
class Entry:
    document: Document
    digest: bytes
    split: Split
    concepts: Concepts | None  # known already under a quota, which cannot be kept without counting them


@dataclass
class Chunk:
    entries: list[Entry] = field(default_factory=list)
    size: int = 0

    @property
    def is_embedded(self) -> bool:
        return any(isinstance(entry.document, EmbeddedDocument) for entry in self.entries)

    def plain(self) -> "Chunk":
        """For another process: only what splitting needs, and none of a plug-in's classes."""
        entries = []
        for entry in self.entries:
            passages = tuple(Passage(str(p.text), str(p.form), Role(p.role)) for p in entry.document.passages)
            entries.append(replace(entry, document=Document(passages, str(entry.document.origin))))
        return Chunk(entries, self.size)

    def content(self, split_document: Callable[[Document], Concepts], min_concepts: int) -> Content:
        split = [(e, _concepts(e.document, split_document) if e.concepts is None else e.concepts) for e in self.entries]
        kept = [(entry, concepts) for entry, concepts in split if len(concepts) >= min_concepts]
        return Content(
            documents=[(entry.split, concepts) for entry, concepts in kept],
            digests=[entry.digest for entry in self.entries],
            left_out={TOO_SHORT: len(split) - len(kept)} if len(kept) < len(split) else {},
            embedded=[e.document.opening(len(c)) for e, c in kept if isinstance(e.document, EmbeddedDocument)],
        )


@dataclass(frozen=True)
class Chunker:
    manifest: Manifest
    split_document: Callable[[Document], Concepts]
    seen: Seen
    splitter: Splitter

    def chunks(
        self, documents: Iterable[Document | LeftOut], source: StoredSource, quota: int | None, left_out: Counter[str]
    ) -> Iterator[Chunk]:
        """Counts in `left_out` what reaches no chunk."""
        chunk, before = Chunk(), 0
        for entry in self._entries(documents, source, quota, left_out):
            chunk.entries.append(entry)
            chunk.size += sum(len(passage.text) for passage in entry.document.passages)
            if chunk.size >= min(max(SMALLEST, before // GROWTH), LARGEST):
                yield chunk
                chunk, before = Chunk(), before + chunk.size
        if chunk.entries:
            yield chunk

    def name(self, chunk: Chunk) -> str:
        """A digest of all that decides the shard's content: a shard of this name is never stale."""
        space = asdict(self.manifest.space) | {"encoder": None}
        entries = [(e.digest.hex(), e.split, None if e.concepts is None else len(e.concepts)) for e in chunk.entries]
        given = [digest_vectors(e.document.vectors) for e in chunk.entries if isinstance(e.document, EmbeddedDocument)]
        return digest([FORMAT, space, self.manifest.min_concepts, entries, *given])

    def used(self, chunk: Chunk) -> int:
        """How much of a quota the chunk takes."""
        lengths = (len(entry.concepts or ()) for entry in chunk.entries)
        return sum(length for length in lengths if length >= self.manifest.min_concepts)

    def _entries(
        self, documents: Iterable[Document | LeftOut], source: StoredSource, room: int | None, left_out: Counter[str]
    ) -> Iterator[Entry]:
        shortest, whole, repeated = self.manifest.min_concepts, None, False

        def is_new(key: bytes) -> bool:
            """What is given as held out stays whole, even where another source has the same."""
            new = self.seen.add(key)
            return self.seen.add(key + source.fingerprint.encode()) if source.is_held_out else new

        for document in documents:
            if isinstance(document, LeftOut):
                left_out[document.reason] += 1
                continue
            if document.part_of is not whole:  # another source may hold the same text undivided, or cut elsewhere
                whole = document.part_of
                repeated = whole is not None and not is_new(_digest(whole))
            if room is not None and room < shortest:
                left_out[PAST_LIMIT] += 1
            elif repeated or not is_new(key := _digest(document)):
                left_out[DUPLICATE] += 1
            elif isinstance(split := self.splitter.split(document, source.given), str):
                left_out[split] += 1
            else:
                concepts = None
                if room is not None:
                    concepts = _concepts(document, self.split_document)
                    if len(concepts) > room:
                        left_out[CUT_SHORT] += 1
                        concepts = concepts[:room]
                    if len(concepts) >= shortest:
                        room -= len(concepts)
                yield Entry(document, key, split, concepts)


def _concepts(document: Document, split_document: Callable[[Document], Concepts]) -> Concepts:
    return document.concepts() if isinstance(document, EmbeddedDocument) else split_document(document)


def _digest(document: Document) -> bytes:
    state = hashlib.sha256()
    for passage in document.passages:
        state.update(f"{passage.form} {passage.role:d} {len(passage.text)} ".encode())
        state.update(passage.text.encode())
    return state.digest()[:16]
