"""Sources in, a data set out.

A shard is named for its content, and the manifest is replaced last. So starting, resuming, repairing, updating and
adding are one job: walk the sources, and write each shard that is not there yet.
"""

import logging
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from data_prep import concepts
from data_prep.checksums import is_intact
from data_prep.chunks import Chunker, Concepts, Seen
from data_prep.dataset import Dataset
from data_prep.document import Document
from data_prep.embedding import BATCH_SUFFIX, Embedder
from data_prep.errors import UserError
from data_prep.files import LOCK, require_vacant, sole_writer
from data_prep.finish import finish
from data_prep.manifest import MANIFEST, Manifest, StoredSource
from data_prep.parts import WORK, Part, missing_parts
from data_prep.plan import Source, describe, given_split, plan
from data_prep.progress import Progress
from data_prep.shards import RECEIPT, SHARDS
from data_prep.space import Encoder
from data_prep.splits import Split, Splitter
from data_prep.workers import MOST_WORKERS, Workers
from data_prep.writer import Writer

log = logging.getLogger(__name__)


def prepare(
    sources: Sequence[Source],
    out: Path,
    encoder: Encoder,
    *,
    split_document: Callable[[Document, Encoder], Concepts] = concepts.split_document,
    min_concepts: int = 2,
    max_concepts: int | None = None,
    part: Part | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Returns the data set's summary. A `part` writes only its share of the shards, and returns the counts of those.

    `workers` is how many processes embed. The default is one for each GPU of an encoder that is `Reloadable`.
    """
    check_request(sources, out, min_concepts, max_concepts, workers)
    named = describe(sources, max_concepts)
    _claim(out, Manifest(encoder.space, min_concepts))
    with nullcontext() if part else sole_writer(out):
        manifest = Manifest.read(out)
        steps = plan(manifest, named, out)
        if part:
            part.note_start(out)
        elif not any(step.changed for step in steps) and _is_whole(out, manifest):
            log.info("%s is up to date", out)
            if (moved := [step.stored for step in steps]) != manifest.sources:
                replace(manifest, sources=moved).write(out)
            return Dataset(out).summary()

        size = sum(step.size for step in steps)
        parts = part.count if part else 1
        progress = Progress(out, size=size, width=encoder.space.width, limit=max_concepts, parts=parts)
        pool = Workers(Embedder(encoder, split_document, min_concepts, out / WORK, progress), workers)
        with closing(Seen()) as seen, closing(Splitter()) as splitter, closing(progress), closing(pool):
            chunker = Chunker(manifest, lambda document: split_document(document, encoder), seen, splitter)
            stored = Writer(out, pool, chunker, progress, part).write(steps)
        if part:
            part.note_end(out)
            return _part_summary(out, part, [s for s, step in zip(stored, steps, strict=True) if step.changed])

        _require_training(out, manifest, stored)
        present = {source.domain for source in stored if source.concepts}
        order = [*manifest.domains, *(source.domain for source in sources)]
        domains = [domain for domain in dict.fromkeys(order) if domain in present]
        finish(out, replace(manifest, domains=domains, sources=stored))
        return Dataset(out).summary()


def check_request(
    sources: Sequence[Source], out: Path | None, min_concepts: int, max_concepts: int | None, workers: int | None = None
) -> None:
    """Refuses what can be refused at once, without an encoder."""
    if not sources:
        raise UserError("name at least one source")
    if min_concepts < 1:
        raise UserError(f"--min-concepts must be at least 1, not {min_concepts}")
    if max_concepts is not None and max_concepts < (least := len(sources) * min_concepts):
        raise UserError(f"--max-concepts must be at least {least}, for a document from each source")
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MOST_WORKERS):
        raise UserError(f"--workers takes a number from 1 to {MOST_WORKERS}, not {workers!r}")
    for source in sources:
        given_split(source)  # notices a wrong as=
        source.size()  # notices a missing one without reading it
    if out is None:
        return
    try:
        require_vacant(out, what="a data set")
    except UserError:
        # In this order, because another part may write the manifest at any moment.
        if not (out / MANIFEST).is_file():
            raise
        Manifest.read(out)


def _claim(out: Path, wanted: Manifest) -> None:
    """Makes `out` a data set with these settings, unless it has others. Parts may do this all at once."""
    if _is_free(out, wanted):
        out.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(out / LOCK):
            if _is_free(out, wanted):
                wanted.write(out)
                # Keeps the corpus out of commits, and the data set out of a source folder that contains it.
                (out / ".gitignore").write_text("*\n")
    found = Manifest.read(out)
    wanted.space.require_same(found.space, ours="the encoder", theirs=str(out))
    if found.min_concepts != wanted.min_concepts:
        raise UserError(f"{out} has --min-concepts {found.min_concepts}: give the same, or prepare a new folder")


def _is_free(out: Path, wanted: Manifest) -> bool:
    """An attempt that failed before it embedded anything binds nobody to its settings."""
    if not (out / MANIFEST).exists():
        return True
    found = Manifest.read(out)
    embedded = found.sources or any(out.glob(f"{SHARDS}/*/{RECEIPT}")) or any(out.glob(f"{WORK}/*{BATCH_SUFFIX}"))
    return found != wanted and not embedded


def _is_whole(out: Path, manifest: Manifest) -> bool:
    return all(is_intact(path, expected) for path, expected in manifest.files(out).items())


def _require_training(out: Path, before: Manifest, sources: Sequence[StoredSource]) -> None:
    shards = [shard for source in sources for shard in source.shards]
    only_held_out = all(source.is_held_out for source in sources) and any(shard.documents for shard in shards)
    if only_held_out or any((shard.table(out)["split"] == Split.TRAIN).any() for shard in shards):
        for source in sources:
            if not source.concepts:
                log.warning("%r gave no documents (%s)", source.name, _reasons([source]))
        return
    if not before.sources:  # nothing here can be used, so leave the folder free for other options
        shutil.rmtree(out / SHARDS, ignore_errors=True)
    raise UserError(
        f"too few documents for a training split: {sum(shard.documents for shard in shards)} usable, "
        f"none of them in training ({_reasons(sources)}). Whole documents are held out, so give more of them: "
        "a file or a JSON line each"
    )


def _reasons(sources: Sequence[StoredSource]) -> str:
    left_out = sum((Counter(source.left_out) for source in sources), Counter[str]())
    return "left out: " + (", ".join(f"{number} {reason}" for reason, number in left_out.items()) or "none")


def _part_summary(out: Path, part: Part, sources: Sequence[StoredSource]) -> dict[str, Any]:
    shards = [shard for source in sources for shard in source.shards]
    return {
        "part": str(part),
        "documents": sum(shard.documents for shard in shards),
        "concepts": sum(shard.concepts for shard in shards),
        "left_out": dict(sum((Counter(shard.left_out) for shard in shards), Counter[str]())),
        "missing_parts": missing_parts(out, part.count),
    }
