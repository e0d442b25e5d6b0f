"""A linear probe: ridge regression on standardised features, to a score or to one-hot classes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Float32

PENALTIES = tuple(10 ** (power / 2) for power in range(-8, 7))  # in units of a feature's variance
HELD_OUT = 5  # one training example in this many chooses the penalty
_EXAMPLES_AT_ONCE = 4_096

Sides = Float32[np.ndarray, "examples sides width"]  # a vector for each of an example's one or two texts


@dataclass(frozen=True)
class Probe:
    weights: Float[np.ndarray, "features outputs"]
    bias: Float[np.ndarray, " outputs"]
    penalty: float

    def __call__(self, sides: Sides) -> Float[np.ndarray, " examples"]:
        outputs = np.concatenate([_features(sides[block]) @ self.weights for block in _blocks(len(sides))]) + self.bias
        return outputs.argmax(1) if len(self.bias) > 1 else outputs[:, 0]


def fit_probe(
    sides: Sides, labels: Float[np.ndarray, " examples"], classes: int, score: Callable[[np.ndarray, np.ndarray], float]
) -> Probe:
    """The examples come in random order. With no `classes` the labels are scores. `score` takes labels and guesses."""
    targets = np.eye(classes)[labels.astype(int)] if classes else labels[:, None]
    held, outputs = len(sides) // HELD_OUT, targets.shape[1]
    rest = _products(sides[held:], targets[held:])
    trials = _solve(rest, outputs, PENALTIES)
    best = max(trials, key=lambda probe: (score(labels[:held], probe(sides[:held])), probe.penalty))
    return _solve(rest + _products(sides[:held], targets[:held]), outputs, (best.penalty,))[0]


def _features(sides: Sides) -> Float[np.ndarray, "examples features"]:
    """No linear function of two vectors can say how alike they are, so a pair adds their difference and product."""
    first, last = sides[:, 0].astype(np.float64), sides[:, -1]
    return first if sides.shape[1] == 1 else np.hstack([first, last, np.abs(first - last), first * last])


def _products(sides: Sides, targets: np.ndarray) -> np.ndarray:
    """Of every two columns of [1, features, targets], summed over the examples."""
    parts = ((_features(sides[block]), targets[block]) for block in _blocks(len(sides)))
    joints = (np.hstack([np.ones((len(features), 1)), features, own]) for features, own in parts)
    return np.asarray(sum(joint.T @ joint for joint in joints))


def _solve(products: np.ndarray, outputs: int, penalties: tuple[float, ...]) -> list[Probe]:
    mean = products[0, 1:] / products[0, 0]
    covariance = products[1:, 1:] / products[0, 0] - np.outer(mean, mean)
    x, y = slice(-outputs), slice(-outputs, None)
    scale = np.sqrt(covariance.diagonal()[x].clip(min=1e-12))[:, None]
    variances, axes = np.linalg.eigh(covariance[x, x] / scale / scale.T)
    rotated = axes.T @ (covariance[x, y] / scale)
    weights = (axes @ (rotated / (variances[:, None] + penalty)) / scale for penalty in penalties)
    return [Probe(own, mean[y] - mean[x] @ own, penalty) for own, penalty in zip(weights, penalties, strict=True)]


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _EXAMPLES_AT_ONCE) for start in range(0, count, _EXAMPLES_AT_ONCE))
