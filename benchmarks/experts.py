"""64 experts against 8 at the same active size: the whole model, forward and backward."""

import argparse
from collections.abc import Callable

import jax

from benchmarks.step import on_devices, random_batch, task_for
from benchmarks.timing import race, show
from vmmoe_jax import prng
from vmmoe_jax.config import Config, load_config

ROUNDS = 7


def passes(config: Config) -> Callable[[int], object]:
    task = task_for(config)
    weights, gradients = task.init({}, 0, 0).weights, jax.jit(task.gradients)
    batches = [on_devices(task, random_batch(config, seed)) for seed in range(ROUNDS + 2)]
    key = prng.key(0)
    return lambda number: jax.block_until_ready(gradients(weights, batches[number], key))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    configs = {f"{n} experts": load_config(args.preset, [*args.overrides, f"model.experts={n}"]) for n in (8, 64)}
    seconds = race({name: passes(config) for name, config in configs.items()}, rounds=ROUNDS)
    show({name: config.train.rows * config.train.row_length / seconds[name] for name, config in configs.items()})


if __name__ == "__main__":
    main()
