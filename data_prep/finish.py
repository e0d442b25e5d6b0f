"""The last step of `prepare`: statistics and manifest. It can be repeated, and killed at any point."""

import shutil
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from data_prep.checksums import checksum, is_intact
from data_prep.index_files import INDEX
from data_prep.manifest import STATISTICS, Manifest, statistics_path
from data_prep.parts import WORK
from data_prep.reader import ConceptReader
from data_prep.shards import SHARDS
from data_prep.splits import Split
from data_prep.statistics import Statistics


def finish(out: Path, manifest: Manifest) -> None:
    """`manifest` has the new sources, and still the statistics of before."""
    (out / STATISTICS).mkdir(exist_ok=True)
    editions, statistics = manifest.editions(), {}
    for count, edition in enumerate(editions, start=1):
        # Runs may have begun on any edition that was once the latest.
        if edition in manifest.statistics or count == len(editions):
            path = statistics_path(out, edition)
            if not is_intact(path, manifest.statistics.get(edition, "")):
                _statistics(ConceptReader(out, replace(manifest, sources=manifest.sources[:count]))).save(path)
            statistics[edition] = checksum(path)
    manifest = replace(manifest, statistics=statistics)
    manifest.write(out)
    _sweep(out, manifest)


def _sweep(out: Path, manifest: Manifest) -> None:
    """Removes what the manifest does not use, and the index of an edition that can no longer be opened."""
    files = manifest.files(out)
    used = {*files, *(path.parent for path in files), *(out / INDEX / edition for edition in manifest.statistics)}
    name = "[0-9a-f]" * 32
    for folder in {*(out / SHARDS).glob(name), *(out / INDEX).glob(name)} - used:
        shutil.rmtree(folder)
    for file in {*(out / STATISTICS).glob(f"{name}.*"), *(out / INDEX).glob(f"{name}.*")} - used:
        file.unlink()
    shutil.rmtree(out / WORK, ignore_errors=True)


def _statistics(reader: ConceptReader) -> Statistics:
    spans = tqdm(list(reader.scan()), desc="statistics", unit=" batches", delay=2)
    of_all = not (reader.documents.split == Split.TRAIN).any()  # a test set, which nothing can train on
    batches = (reader.vectors(*span)[reader.in_training(*span) | of_all] for span in spans)
    return Statistics.of(batches, reader.space.width)
