"""A preset's whole `vmmoe train`, against the same command in another checkout: its cost, and what it learns."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import vmmoe_jax
from benchmarks.timing import checkouts, run_python
from vmmoe_jax.cli.text import table
from vmmoe_jax.training.run import METRICS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("data", type=Path, help="a data set that both checkouts can read")
    parser.add_argument("other", type=Path, help="a checkout of another commit")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        runs, columns = (args.out or Path(scratch)).resolve(), {}
        command = ["-m", "vmmoe_jax", "train", args.preset, "--data", args.data.resolve(), "--out"]
        # Both train first, with empty compilation caches: a child's peak memory would count what evaluating took here.
        costs = {
            name: run_python(checkout, [*command, runs / name], cache=Path(scratch, f"{name}.compiled"))
            for name, checkout in checkouts(args.other).items()
        }
        for name, cost in costs.items():
            run = runs / name
            lines = [json.loads(line) for line in (run / METRICS).read_text().splitlines()]
            # A run's own validation ranks among `loss.negatives`, which may differ. `evaluate` has one pool for both.
            scores = vmmoe_jax.evaluate(run, args.data, split="validation", rollouts=0)
            columns[name] = {
                "steps": f"{lines[-1]['step']:,}",
                "CPU seconds": f"{cost.cpu_seconds:.0f}",
                "seconds": f"{cost.seconds:.0f}",
                "concepts/s": f"{statistics.median(line['concepts_per_second'] for line in lines):,.0f}",
                "peak GB": f"{cost.peak_bytes / 1e9:.2f}",
                "validation MRR": f"{scores['model']['mrr']:.4f}",
                **{f"  {domain}": f"{own['model']['mrr']:.4f}" for domain, own in scores["domains"].items()},
                "best baseline's MRR": f"{scores['best_baseline']['mrr']:.4f}",
                "cosine": f"{scores['model']['cosine']:.4f}",
                "flow loss": f"{lines[-1].get('validation/sample_loss', float('nan')):.4f}",
            }
    print(table(["", *columns], [[row, *(column[row] for column in columns.values())] for row in columns["this"]]))


if __name__ == "__main__":
    main()
