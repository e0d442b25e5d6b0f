"""How fast the loader feeds the `gpu` preset, and how well it mixes, on synthetic data larger than its buffer.

    python -m benchmarks.feed cache FOLDER    from the page cache, by CPU time
    python -m benchmarks.feed store FOLDER    with strace delaying every open and read of a shard, by the clock
    python -m benchmarks.feed mixing FOLDER   if the data were sorted by topic, beside a global shuffle

FOLDER is written if it is not there. Settings such as `train.rows=128` may follow it.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks import scale
from benchmarks.timing import peak_resident_bytes
from data_prep.dataset import Dataset
from data_prep.splits import Split
from vmmoe_jax.cli.text import table
from vmmoe_jax.config import load_config
from vmmoe_jax.training.batches import Batches

REQUESTS = "openat,read,pread64,newfstatat"
TOPICS = 100


def loader(dataset: Dataset, settings: list[str], split: Split = Split.TRAIN) -> Batches:
    return Batches(dataset, load_config("gpu", settings), split=split, tags=dataset.domains)


def cache(args: argparse.Namespace) -> None:
    """Steady state: the steps that are timed come after the first buffers, and last for several more."""
    began, dataset = time.perf_counter(), Dataset(args.folder)
    if args.reopen:
        dataset._open = dataset._open.__wrapped__
    start, steps = 2_000, args.warm_up + args.steps  # in the curriculum's last stage
    batches = iter(loader(dataset, args.settings).prefetched(start, start + 2 * steps))
    next(batches)
    print(f"first batch after {time.perf_counter() - began:.1f} s")
    for _ in islice(batches, args.warm_up):
        pass
    clock, cpu = time.perf_counter(), time.process_time()
    concepts = sum(int(batch.inputs.real.sum()) for batch in islice(batches, args.steps))
    clock, cpu = time.perf_counter() - clock, time.process_time() - cpu
    print(f"{concepts / cpu:,.0f} concepts a CPU second, {concepts / clock:,.0f} a second by the clock")
    print(f"peak memory {peak_resident_bytes() / 1e9:.2f} GB")
    if args.validate:
        validation = loader(dataset, args.settings, Split.VALIDATION)
        for time_ in ("first", "second"):
            began = time.perf_counter()
            list(validation.prefetched(0, validation.config.train.validation_batches))
            print(f"the {time_} validation's batches: {time.perf_counter() - began:.2f} s")


def store(args: argparse.Namespace) -> None:
    """The real reader's own system calls are slowed, so none goes uncounted, and one that held the GIL would show."""
    files = [f"--trace-path={path}" for path in args.folder.resolve().glob("shards/*/*")]
    with tempfile.NamedTemporaryFile("r") as trace:
        strace = ["strace", "-f", "--seccomp-bpf", "-s0", f"-o{trace.name}", f"--trace={REQUESTS}", *files]
        delay = f"--inject={REQUESTS}:delay_enter={args.latency}ms"
        again = ["cache" if word == "store" else word for word in sys.argv[1:]]
        subprocess.run([*strace, delay, sys.executable, "-m", "benchmarks.feed", *again], check=True)
        calls = re.findall(r"^\d+ +(?:<\.\.\. )?(\w+).*= (\d+)", trace.read(), re.MULTILINE)
    sizes = np.array([int(result) for call, result in calls if "read" in call])
    print(f"in all {len(calls):,} requests, of which {len(sizes):,} reads, of {sizes.sum() / 1e9:.2f} GB")
    print(f"the mean read is {sizes.mean() / 1e6:.2f} MB, and the largest {sizes.max() / 1e6:.2f} MB")


def mixing(args: argparse.Namespace) -> None:
    """A topic is a hundredth of the stored order. The distance from an even mix is the total variation."""
    dataset, spans = Dataset(args.folder), (1, 8, 64)
    hashes = dataset.text_hashes(0, dataset.concepts).astype(np.uint32)
    order = hashes.argsort()

    def topics(served: np.ndarray) -> np.ndarray:
        ids = order[in_order.searchsorted(served.ravel())]
        return np.bincount(ids * TOPICS // dataset.concepts, minlength=TOPICS)

    def distance(counts: np.ndarray, span: int) -> str:
        sums = counts[: len(counts) // span * span].reshape(-1, span, TOPICS).sum(1)
        return f"{abs(sums / sums.sum(1, keepdims=True) - 1 / TOPICS).sum(1).mean() / 2:.3f}"

    in_order, rows = hashes[order], []
    for name, settings in (("buffered", []), ("global", [f"train.shuffle_buffer={dataset.concepts}"])):
        batches = loader(dataset, [*args.settings, *settings]).prefetched(0, args.steps)
        served = [(topics(b.target_hash[b.loss_mask]), topics(b.negative_hash)) for b in batches]
        targets, negatives = np.array(served).swapaxes(0, 1)
        met = f"{(targets > 0).sum(1).mean():.1f}"
        rows.append([name, met, *(distance(targets, span) for span in spans), distance(negatives, 1)])
    print(table(["", "topics a batch", *(f"distance over {span}" for span in spans), "of negatives"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = {measure.__name__: measure for measure in (cache, store, mixing)}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--concepts", type=int, default=3_200_000)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--domains", type=int, default=1)
    parser.add_argument("--steps", type=int, default=320)
    parser.add_argument("--warm-up", type=int, default=80, help="steps")
    parser.add_argument("--latency", type=int, default=30, help="of a request to the store, in milliseconds")
    parser.add_argument("--reopen", action="store_true", help="keep no file open, as with very many shards")
    parser.add_argument("--validate", action="store_true", help="also time the validation's batches")
    args = parser.parse_intermixed_args()
    if not args.folder.exists():
        scale.write(args.folder, concepts=args.concepts, width=args.width, domains=args.domains)
    measures[args.measure](args)


if __name__ == "__main__":
    main()
