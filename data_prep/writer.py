"""Walks the sources, and has each shard written that is this part's and is not there yet."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from data_prep.chunks import Chunk, Chunker
from data_prep.errors import UserError
from data_prep.manifest import StoredSource
from data_prep.parts import Part
from data_prep.plan import Source, Step
from data_prep.progress import Progress
from data_prep.reader import shard_fingerprints
from data_prep.shards import SHARDS, Shard, finished_shard
from data_prep.splits import SplitIndex
from data_prep.workers import Workers

Pending = list[Callable[[], Shard]]


@dataclass(frozen=True)
class Writer:
    out: Path
    workers: Workers
    chunker: Chunker
    progress: Progress
    part: Part | None
    _numbers: Iterator[int] = field(default_factory=count)  # of the chunks, across sources

    def write(self, steps: Sequence[Step]) -> list[StoredSource]:
        """Each source with its shards: for a part, only with the part's own."""
        sources, inherited, changed = [], None, False
        for step in steps:
            room, changed = step.stored.max_concepts if inherited is None else inherited, changed or step.changed
            # Parts leave repairs to the last command, and a walk checks each shard as it comes to it.
            unchecked = self.part or (step.source and changed)
            damaged = [] if unchecked else [shard for shard in step.stored.shards if not shard.is_intact(self.out)]
            if step.source and (changed or damaged):
                stored, pending, used = self._walk(step.source, step.stored, room and room // step.stored.sharers)
            elif damaged:
                raise UserError(
                    f"{damaged[0].folder(self.out)} is damaged: to repair it, name its source, {step.stored.name!r} "
                    f"(domain {step.stored.domain!r})"
                )
            else:
                self.progress.skip(step.size)
                stored, pending, used = self._keep(step.stored), None, step.stored.concepts
            inherited = room - used if room is not None and stored.sharers > 1 else None
            sources.append((stored, pending))
        self.workers.join()
        return [_with_shards(*source) for source in sources]

    def _walk(self, source: Source, stored: StoredSource, quota: int | None) -> tuple[StoredSource, Pending, int]:
        """Also says how much of the quota all the parts together use."""
        for shard in stored.shards:
            with suppress(UserError):  # the splits of a lost shard follow from its text again
                self._note_splits(shard, stored, self.chunker.splitter.before)
        pending, left_out, used = [], Counter[str](), 0
        for chunk in self.chunker.chunks(source.documents(), stored, quota, left_out):
            used += self.chunker.used(chunk)
            if self.part is None or self.part.owns(next(self._numbers)):
                pending.append(self._shard(chunk))
        return replace(stored, left_out=left_out), pending, used

    def _keep(self, stored: StoredSource) -> StoredSource:
        for shard in stored.shards:
            self._note_splits(shard, stored, self.chunker.splitter.index)
            for digest in shard.table(self.out)["digest"]:
                self.chunker.seen.add(digest.tobytes())
        return stored

    def _note_splits(self, shard: Shard, source: StoredSource, index: SplitIndex) -> None:
        fingerprints, _ = shard_fingerprints(self.out, shard)
        index.add_all(fingerprints, shard.table(self.out)["split"], given=source.is_held_out)

    def _shard(self, chunk: Chunk) -> Callable[[], Shard]:
        """Gives the shard, once the workers are done."""
        folder = self.out / SHARDS / self.chunker.name(chunk)
        if shard := finished_shard(folder):
            self.progress.skip(chunk.size)
            return lambda: shard
        return self.workers.submit(folder, chunk).result


def _with_shards(stored: StoredSource, pending: Pending | None) -> StoredSource:
    if pending is None:
        return stored
    shards = [shard() for shard in pending]
    left_out = sum((Counter(shard.left_out) for shard in shards), Counter(stored.left_out))
    return replace(stored, shards=shards, left_out=dict(sorted(left_out.items())))
