"""The time and peak memory of `Dataset.nearest`. Run it twice: on a large data set, the first run builds the index.

python -m benchmarks.index DATA [--queries N] [-k N]
"""

import argparse
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import peak_resident_bytes
from data_prep.dataset import Dataset

LATER = 10  # searches

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--queries", type=int, default=16, help="stored concepts, in each search (default: 16)")
    parser.add_argument("-k", type=int, default=16)
    args = parser.parse_args()
    data, rng = Dataset(args.data), np.random.default_rng(0)
    print(f"{data!r}, memory {peak_resident_bytes() / 1e6:.0f} MB")
    for what, searches in (("first search", 1), ("each later one", LATER)):
        batches = [data.vectors(rng.integers(data.concepts, size=args.queries), 1) for _ in range(searches)]
        start = time.process_time()
        for queries in batches:
            data.nearest(queries, args.k)
        seconds = (time.process_time() - start) / searches
        print(f"{what}: {seconds:.3f} CPU s, peak memory {peak_resident_bytes() / 1e6:.0f} MB")
    print("index:", data.summary()["index"])
