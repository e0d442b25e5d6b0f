"""The whole of `vmmoe evaluate` with its defaults: time, peak memory, and how far another checkout's figures differ.

python -m benchmarks.evaluate RUN --data DATA [--against CHECKOUT] [--rounds N]

The first round has an empty compilation cache, and later ones use what it left.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import jax

from benchmarks.timing import checkouts, run_python
from vmmoe_jax.cli.text import table

PARTS = {  # by what a figure's path in the JSON holds
    "the model's metrics": ".model.",
    "the baselines' metrics": ".baselines.",
    "verdicts' differences and intervals": ".against_best.",
    "generation": ".generation.",
}


def figures(result: Any) -> dict[str, float]:
    named = jax.tree.leaves_with_path(result)
    return {"." + jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in named if type(x) is float}


def differences(ours: dict[str, float], theirs: dict[str, float]) -> list[list[str]]:
    rows = []
    for title, part in PARTS.items():
        if apart := {name: abs(ours[name] - theirs[name]) for name in ours.keys() & theirs.keys() if part in name}:
            largest, mean = max(apart, key=apart.__getitem__), sum(apart.values()) / len(apart)
            rows.append([title, str(len(apart)), f"{mean:.1e}", f"{apart[largest]:.1e}", largest[1:]])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--against", metavar="CHECKOUT", type=Path, help="another tree that reads the run and the data")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    command = ["-m", "vmmoe_jax", "evaluate", args.run.resolve(), "--data", args.data.resolve(), "--json"]
    results = {}
    with tempfile.TemporaryDirectory() as caches:
        for number in range(args.rounds):
            runs = {
                name: run_python(checkout, command, cache=Path(caches, name))
                for name, checkout in checkouts(args.against).items()
            }
            rows = [
                [name, f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}", f"{run.peak_bytes / 1e9:.2f}"]
                + [f"{theirs / ours:.2f}x" for theirs, ours in zip(run[:2], runs["this"][:2], strict=True)]
                for name, run in runs.items()
            ]
            header = ["warm" if number else "cold", "wall s", "CPU s", "peak GB", "this is, by wall", "by CPU"]
            print(table(header, rows), end="\n\n", flush=True)
            results = {name: figures(json.loads(run.output)) for name, run in runs.items()}
    if args.against:
        print(table(["", "figures", "mean difference", "largest", "at"], differences(*results.values())))


if __name__ == "__main__":
    main()
