"""`generate` for 64 steps, from a bundle with random weights, against the peer with its cache."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import vmmoe_jax
from benchmarks import peer
from benchmarks.step import WIDTH
from benchmarks.timing import race, show
from data_prep.space import Space
from vmmoe_jax.config import ModelConfig, load_config
from vmmoe_jax.inference.bundle import write_bundle
from vmmoe_jax.inference.model import Model
from vmmoe_jax.model.definition import StoredModel

STEPS, OPENING, ROUNDS = 64, 8, 9


def peer_generator(shape: ModelConfig, openings: np.ndarray, setting: peer.Setting) -> Callable[[int], object]:
    model = peer.Peer(shape, WIDTH, setting).eval()
    if setting.bfloat16:
        model.bfloat16()  # nothing trains, so it needs no master weights
    return lambda number: model.generate(openings[number], STEPS)


def compare(model: Model, rows: int) -> None:
    openings = np.random.default_rng(rows).standard_normal((ROUNDS + 2, rows, OPENING, WIDTH), np.float32)
    theirs = functools.partial(peer_generator, model.config, openings)
    contenders = {
        f"VMMoE, batch {rows}": lambda number: model.generate(openings[number], STEPS),
        f"peer, batch {rows}": theirs(peer.best_setting(theirs, compiled=False)),
    }
    show({name: rows * STEPS / seconds for name, seconds in race(contenders, rounds=ROUNDS).items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    config, space = load_config(parser.parse_args().preset), Space("none", "0", "mean", False, False, 32, WIDTH)
    stored = StoredModel(config, space, ("any",), "random", 0, config.model.max_window, read=dict)
    with tempfile.TemporaryDirectory() as folder:
        model = vmmoe_jax.load(write_bundle(stored, stored.model_def.init(0), Path(folder, "bundle")).folder)
        for rows in (1, 32):
            compare(model, rows)


if __name__ == "__main__":
    main()
