"""The waits before a first result, each in a new process: cold, with an empty compilation cache, and then warm.

python -m benchmarks.startup RUN [--against CHECKOUT] [--only python|generate|train]

The run's data set must be where it was. The import, `load` and `predict` are laps of one program.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import vmmoe_jax as vm
from benchmarks.timing import checkouts, run_python
from vmmoe_jax.cli.text import table
from vmmoe_jax.training.run import Run

LINE = "The river rises in the hills to the north of the town."
BANK = 10_000  # concepts in the bundle
LAPS = """
import json, sys, time
laps, clocks = {}, [(time.perf_counter(), time.process_time())]
def lap(name):
    clocks.append((time.perf_counter(), time.process_time()))
    laps[name] = [now - before for now, before in zip(clocks[-1], clocks[-2])]
import vmmoe_jax as vm
lap("import vmmoe_jax")
model = vm.load(sys.argv[1])
lap("load")
model.predict([[1.0] * model.space.width] * 8)
lap("first predict")
print(json.dumps(laps))
"""

Laps = dict[str, tuple[float, ...]]  # wall and CPU seconds
Wait = Callable[[Path, Path], Laps]  # of a checkout and a compilation cache


def waits(run: Path, scratch: Path) -> dict[str, Wait]:
    vm.export(run, scratch / "bundle", bank=BANK)

    def python(kind: str, model: Path) -> Wait:
        def laps(checkout: Path, cache: Path) -> Laps:
            output = run_python(checkout, ["-c", LAPS, model], cache=cache).output
            return {f"{name}, {kind}": seconds for name, seconds in json.loads(output).items()}

        return laps

    def generate(kind: str, model: Path) -> Wait:
        command = ["-m", "vmmoe_jax", "generate", str(model), LINE, "--no-stop"]
        return lambda checkout, cache: {f"generate, {kind}": run_python(checkout, command, cache=cache)[:2]}

    def first_step(checkout: Path, cache: Path) -> Laps:
        places = ["--data", str(Run.open(run).data), "--out", tempfile.mkdtemp(dir=scratch)]
        command = ["-m", "vmmoe_jax", "train", "cpu", "train.log_every=1", *places]
        return {"a new run's first step": run_python(checkout, command, cache=cache, until="step 1/")[:2]}

    models = {"run": run, "bundle": scratch / "bundle"}
    of_models = {
        f"{wait.__name__} {kind}": wait(kind, path) for wait in (python, generate) for kind, path in models.items()
    }
    return of_models | {"train": first_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--against", metavar="CHECKOUT", type=Path, help="another tree that reads the run and its data")
    parser.add_argument("--only", choices=("python", "generate", "train"), default="")
    args = parser.parse_args()
    trees, rows = checkouts(args.against), []
    with tempfile.TemporaryDirectory() as scratch:
        for name, wait in waits(args.run.resolve(), Path(scratch)).items():
            if name.startswith(args.only):
                turns = [wait(path, Path(scratch, name, tree)) for _ in range(2) for tree, path in trees.items()]
                rows += [[lap, *("{:.2f} ({:.2f})".format(*turn[lap]) for turn in turns)] for lap in turns[0]]
    print(table(["wall (CPU) s", *(f"{tree}, {state}" for state in ("cold", "warm") for tree in trees)], rows))


if __name__ == "__main__":
    main()
