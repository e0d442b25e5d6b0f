"""`prepare`, from a file of text to a finished data set, against `SentenceTransformer.encode`.

python -m benchmarks.prepare SOURCE ENCODER [--words N] [--rounds N] [--batch-sizes N ...]

The peer runs as it comes, and in bf16 at each batch size. It gets the concepts already split.
Each side has a process of its own. They take turns, on text that is fresh each round.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import race
from data_prep.dataset import Dataset
from data_prep.document import Document
from data_prep.index import unit
from data_prep.sources import Source
from vmmoe_jax.cli.text import table

QUIET = {"TQDM_DISABLE": "1"}


class Side:
    """A process that has loaded its model. `setting` is the peer's dtype and batch size, and is empty for ours."""

    def __init__(self, stack: ExitStack, files: Sequence[Path], name: str, *setting: str) -> None:
        self._files, self._setting = files, setting
        command = [sys.executable, "-P", Path(__file__).with_name("prepare_side.py"), name, *setting]
        began, pipe = time.perf_counter(), subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | QUIET)
        self._process = stack.enter_context(process)
        self.precision = self._answer()
        self.start_up = time.perf_counter() - began
        self.cpu_seconds: list[float] = []

    def __call__(self, number: int) -> None:
        file = self._files[number]
        print(file, file=self._process.stdin, flush=True)
        seconds, self.peak_bytes = self._answer()
        self.cpu_seconds.append(seconds)
        if not self._setting:
            data = Dataset(file.with_suffix(""))
            file.with_suffix(".concepts").write_text(json.dumps(data.texts(np.arange(data.concepts))))

    def vectors(self) -> np.ndarray:
        """Of every round but the warm-up, at unit length."""
        if self._setting:
            rounds = [np.load(file.with_suffix(f".{'-'.join(self._setting)}.npy")) for file in self._files[1:]]
        else:
            rounds = [(data := Dataset(file.with_suffix(""))).vectors(0, data.concepts) for file in self._files[1:]]
        return unit(np.concatenate(rounds))

    def _answer(self) -> Any:
        return json.loads(self._process.stdout.readline() or sys.exit("a side failed"))


def shares_of(source: Source, words: int) -> Iterator[list[str]]:
    """The texts of the source's documents, about `words` words at a time."""
    share, room = [], words
    for document in source.documents():
        if isinstance(document, Document):
            share.append("\n\n".join(passage.text for passage in document.passages))
            if (room := room - len(share[-1].split())) <= 0:
                yield share
                share, room = [], words


def compare(spec: str, name: str, folder: Path, *, words: int, rounds: int, batch_sizes: Sequence[int]) -> str:
    files = []
    for number, share in enumerate(islice(shares_of(Source.parse(spec), words), rounds + 1)):
        files.append(folder / f"{number}.jsonl")
        files[-1].write_text("".join(json.dumps({"text": text}) + "\n" for text in share))
    if len(files) <= rounds:
        raise SystemExit(f"{spec} is too small for a warm-up and {rounds} rounds of {words:,} words")

    with ExitStack() as stack:
        sides = {"prepare": Side(stack, files, name)}
        sides["encode"] = reference = Side(stack, files, name, "auto", "32")
        if reference.precision != "float32":
            sides["encode, float32"] = reference = Side(stack, files, name, "float32", "32")
        sides |= {f"encode, batch {size}": Side(stack, files, name, "bfloat16", str(size)) for size in batch_sizes}
        seconds = race(sides, rounds=rounds, warm_up=1, summary=sum)

    exact = reference.vectors()
    rows = [
        [
            label,
            side.precision,
            f"{len(exact) / seconds[label]:,.0f}",
            f"{seconds[label] / seconds['prepare']:.2f}x",
            f"{len(exact) / sum(side.cpu_seconds[1:]):,.0f}",
            f"{(side.vectors() * exact).sum(axis=1).min():.5f}",
            f"{side.peak_bytes / 1e6:,.0f}",
            f"{side.start_up:.1f}",
        ]
        for label, side in sides.items()
    ]
    headings = ["", "precision", "concepts/s", "prepare is", "a CPU second", "least cosine", "peak MB", "start-up, s"]
    return f"{table(headings, rows)}\n{len(exact):,} concepts. Imports and loading count as start-up alone."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("source")
    add("encoder")
    add("--words", type=int, default=25_000, help="in each round (default: 25000)")
    add("--rounds", type=int, default=3, help="after one to warm up (default: 3)")
    add("--batch-sizes", type=int, nargs="*", default=[16, 32, 64], help="of the peer in bf16 (default: 16 32 64)")
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        print(compare(options.pop("source"), options.pop("encoder"), Path(scratch), **options))
