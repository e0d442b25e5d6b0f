"""Checks and races the kernels at a preset's shape: each pass of the grouped matmul, and attention."""

import argparse
import functools
import traceback
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import race
from vmmoe_jax.config import Config, load_config
from vmmoe_jax.kernels import KERNELS, Kernel
from vmmoe_jax.kernels.experts import Sorting, grouped_matmul, tile_rows
from vmmoe_jax.model.layers import attention

PASSES = ("forward", "input gradient", "weight gradient")
TOLERANCE = {"float32": 5e-3, "bfloat16": 2e-2}  # a GPU's float32 products keep ten bits


def normal(config: Config, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape)), shape, config.train.precision)


def error(actual: object, expected: object) -> float:
    pairs = zip(*(jax.tree.leaves(jax.tree.map(jnp.float32, tree)) for tree in (actual, expected)), strict=True)
    return float(np.max([jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs) for ours, theirs in pairs]))


def report(title: str, contenders: dict[str, Callable[[], object]], errors: dict[str, float], config: Config) -> bool:
    waited = {name: lambda _, run=run: jax.block_until_ready(run()) for name, run in contenders.items()}
    right = {name: errors[name] < TOLERANCE[config.train.precision] for name in contenders}
    for name, seconds in race(waited, rounds=9).items():
        print(f"{title:28}{name:10}{seconds * 1e3:9.2f} ms  error {errors[name]:.1e}{'' if right[name] else '  WRONG'}")
    return all(right.values())


def matmul_passes(kernel: Kernel, x: jax.Array, weights: jax.Array, d_out: jax.Array, chosen: np.ndarray) -> list:
    """For each pass, a call that runs it on the padded layout, and its result with the padding taken out."""
    tile = tile_rows(kernel, rows=len(x), experts=len(weights))
    sorting = Sorting.of(jnp.asarray(chosen)[:, None], experts=len(weights), tile=tile)
    multiply = functools.partial(grouped_matmul, kernel=kernel, tile=tile)

    def run(which: int, x: jax.Array, weights: jax.Array, d_out: jax.Array, sizes: jax.Array) -> jax.Array:
        out, pull_back = jax.vjp(lambda x, weights: multiply(x, weights, sizes), x, weights)
        return (out, *pull_back(d_out))[which]

    inputs = sorting.spread(x), weights, sorting.spread(d_out), sorting.sizes
    calls = [functools.partial(jax.jit(run, static_argnums=0), which, *inputs) for which in range(3)]
    return [(call, call() if which == 2 else call()[sorting.slot[:, 0]]) for which, call in enumerate(calls)]


def race_matmuls(config: Config, routing: str, kernels: list[Kernel]) -> bool:
    model, rows = config.model, config.train.rows * config.train.row_length * config.model.top_k
    appeal = np.arange(1, model.experts + 1) ** (-1.5 if routing == "skewed" else 0.0)
    chosen = np.random.default_rng(0).choice(model.experts, rows, p=appeal / appeal.sum())
    x, d_out = normal(config, rows, model.width), normal(config, rows, 2 * model.expert_width)
    weights = normal(config, model.experts, model.width, 2 * model.expert_width)

    expected = [jnp.zeros(d_out.shape), jnp.zeros(x.shape), jnp.zeros(weights.shape)]
    for expert, matrix in enumerate(jnp.float32(weights)):  # every row by every expert, masked
        own_x, own_d_out = (jnp.where((chosen == expert)[:, None], jnp.float32(a), 0) for a in (x, d_out))
        expected = [
            expected[0] + own_x @ matrix,
            expected[1] + own_d_out @ matrix.T,
            expected[2].at[expert].set(own_x.T @ own_d_out),
        ]

    passes = {kernel: matmul_passes(kernel, x, weights, d_out, chosen) for kernel in kernels}
    verdicts = []
    for which, name in enumerate(PASSES):
        errors = {kernel: error(passes[kernel][which][1], expected[which]) for kernel in kernels}
        verdicts.append(report(f"{name}, {routing}", {k: passes[k][which][0] for k in kernels}, errors, config))
    return all(verdicts)


def race_attention(config: Config) -> bool:
    rows, length, heads = config.train.rows, config.train.row_length, config.model.heads
    *inputs, d_out = normal(config, 4, rows, heads, length, config.model.width // heads)
    window = (np.random.default_rng(0).random((rows, length)) < 1 / 32).cumsum(1)
    mask = jnp.tril(window[:, :, None] == window[:, None])

    def library(implementation: str, *inputs: jax.Array) -> jax.Array:
        query, key, value = (array.swapaxes(1, 2) for array in inputs[:3])
        out = jax.nn.dot_product_attention(query, key, value, mask=inputs[3][:, None], implementation=implementation)
        return out.swapaxes(1, 2)

    def both_passes(function: Callable[..., jax.Array]) -> Callable[[], object]:
        def run(inputs: list[jax.Array], mask: jax.Array, d_out: jax.Array) -> object:
            out, pull_back = jax.vjp(lambda *inputs: function(*inputs, mask), *inputs)
            return out, pull_back(d_out)

        return functools.partial(jax.jit(run), inputs, mask, d_out)

    contenders = {"masked": both_passes(attention)}
    if jax.default_backend() == "gpu":
        contenders["cudnn"] = both_passes(functools.partial(library, "cudnn"))
    expected = both_passes(functools.partial(library, "xla"))()
    return report("attention", contenders, {name: error(run(), expected) for name, run in contenders.items()}, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="+")
    platform, verdicts = jax.default_backend(), []
    kernels = list(dict.fromkeys([KERNELS[platform], "batched", *["pallas"] * (platform == "gpu")]))
    for preset in parser.parse_args().presets:
        print(f"{preset} on {jax.devices()[0].device_kind}")
        config = load_config(preset)
        races = [functools.partial(race_matmuls, config, routing, kernels) for routing in ("balanced", "skewed")]
        for one_race in (*races, functools.partial(race_attention, config)):
            try:
                verdicts.append(one_race())
            except Exception:  # a kernel that does not compile must not cost the other races their figures
                traceback.print_exc()
                verdicts.append(False)
    raise SystemExit(0 if all(verdicts) else "a kernel failed, or gave a wrong result")


if __name__ == "__main__":
    main()
