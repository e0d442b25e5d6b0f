"""Opening a large data set, planning an epoch and serving batches, on synthetic concepts."""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.timing import peak_resident_bytes
from data_prep.dataset import Dataset
from data_prep.document import Document, Passage, Role
from data_prep.prepare import prepare
from data_prep.space import Space
from data_prep.splits import Split
from vmmoe_jax.config import load_config
from vmmoe_jax.training.batches import Batches

CHARACTERS = 100  # of a concept


@dataclass
class Synthetic:
    """A source of numbered concepts, and the encoder that gives each a random vector near its document's."""

    concepts: int
    space: Space
    first: int = 0  # the number of its first concept
    domain: str = "synthetic"
    kind = "synthetic"

    @property
    def location(self) -> str:
        return self.domain

    def fingerprint(self) -> str:
        return str(self.concepts)

    def size(self) -> int:
        return CHARACTERS * self.concepts

    def documents(self) -> Iterator[Document]:
        rng, start = np.random.default_rng(self.first), self.first
        while start < self.first + self.concepts:
            length = int(rng.integers(2, 99))
            # As long as real text, whose length decides the size of a shard.
            yield Document((Passage(f"{start} {length} ".ljust(CHARACTERS * length, "-")),), "synthetic")
            start += length

    def count_tokens(self, texts: Sequence[str]) -> np.ndarray:
        return np.ones(len(texts), int)

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        rng = np.random.default_rng(int(texts[0]))
        topics = rng.standard_normal((len(texts) // 50 + 1, self.space.width), np.float32).repeat(50, axis=0)
        return topics[: len(texts)] + rng.standard_normal((len(texts), self.space.width), np.float32)


def numbered(document: Document, _: object) -> list[tuple[str, Role]]:
    start, length = map(int, document.passages[0].text.split()[:2])
    return [(str(number), Role.CONTEXT) for number in range(start, start + length)]


def write(folder: Path, *, concepts: int, width: int, domains: int = 1) -> None:
    space, each = Space("synthetic", "0", "mean", False, False, 32, width), concepts // domains
    sources = [Synthetic(each, space, 2 * each * number, f"synthetic{number}") for number in range(domains)]
    prepare(sources, folder, sources[0], split_document=numbered)


def measure(folder: Path) -> None:
    def report(what: str, since: float) -> None:
        peak = peak_resident_bytes() / 1e6
        print(f"{what}: {time.perf_counter() - since:.3f} s, peak memory {peak:.0f} MB")

    report("before opening", start := time.perf_counter())
    dataset = Dataset(folder)
    report(f"open {dataset.concepts:,} concepts in {len(dataset.documents):,} documents", start)
    start, config = time.perf_counter(), load_config("gpu", ["curriculum.switch_at=[0,0]"])
    batches = Batches(dataset, config, split=Split.TRAIN, tags=dataset.domains)
    batches.at(0)
    report("the first batch", start)
    for steps in ((0, 20), (20, 60)):
        start = time.perf_counter()
        served = sum(int(batch.inputs.real.sum()) for batch in batches.prefetched(*steps))
        report(f"serve steps {steps} at {served / (time.perf_counter() - start):,.0f} concepts/s", start)
    print("index:", dataset.summary()["index"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the data set")
    parser.add_argument("--concepts", type=int, default=10_000_000)
    parser.add_argument("--width", type=int, default=16)
    args = parser.parse_args()
    if args.folder.exists():
        measure(args.folder)
        return
    start = time.perf_counter()
    write(args.folder, concepts=args.concepts, width=args.width)
    print(f"prepare: {time.perf_counter() - start:.0f} s", flush=True)
    subprocess.run([sys.executable, "-m", "benchmarks.scale", args.folder], check=True)  # for its own peak memory


if __name__ == "__main__":
    main()
