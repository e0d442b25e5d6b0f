"""The compiled programs of a run: its start, a training step and a validation step."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from data_prep.statistics import Statistics
from vmmoe_jax.config import Config, TrainConfig
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.kernels.placement import ROWS
from vmmoe_jax.model.blueprint import Blueprint, Weights
from vmmoe_jax.model.rows import Rows
from vmmoe_jax.train.batches import Batch, Concepts, Targets, pool_count
from vmmoe_jax.train.losses import objective
from vmmoe_jax.train.tally import Tally

Sum = TypeVar("Sum")

_SHRINKAGE = 0.3  # keeps whitening from inflating the directions that hold only noise


class State(NamedTuple):
    """All that a resumed run needs. It holds no random state: noise comes from the seed and the step."""

    step: Int[Array, ""]
    weights: Weights
    optimizer: Any
    longest_window: Int[Array, ""]  # met so far, which bounds the window at inference


def learning_rate(step: Array, train: TrainConfig) -> Array:
    """A linear rise, then half a cosine down to a twentieth of the peak."""
    warmup = int(train.warmup * train.steps)
    decay = optax.cosine_decay_schedule(train.learning_rate, max(train.steps - warmup, 1), alpha=0.05)
    return decay(jnp.maximum(step - warmup, 0)) * jnp.minimum((step + 1) / (warmup + 1), 1)


def normaliser_weights(statistics: Statistics, *, whiten: bool) -> dict[str, np.ndarray]:
    forward = statistics.whitening(_SHRINKAGE) if whiten else statistics.covariance.diagonal().mean() ** -0.5
    inverse = np.linalg.inv(forward) if whiten else 1 / forward
    values = {"mean": statistics.mean, "forward": forward, "inverse": inverse, "typical_norm": statistics.typical_norm}
    return {f"normaliser.{name}": np.asarray(value, np.float32) for name, value in values.items()}


class Trainer:
    def __init__(self, config: Config, blueprint: Blueprint) -> None:
        self.config, self.blueprint = config, blueprint
        placement = blueprint.placement
        self._adam = optax.scale_by_adam(b2=0.95)

        def sharded(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            # The optimiser's moments carry their weight's name, and so get its sharding.
            sharding = placement.weight_sharding(jax.tree_util.keystr(path), leaf.shape)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        self.state_shapes = jax.tree.map_with_path(sharded, jax.eval_shape(self._start, {}, 0, 0))
        state = jax.tree.map(lambda leaf: leaf.sharding, self.state_shapes)
        by_rows, self.everywhere = placement.sharding(ROWS), placement.sharding(P())
        self.batch_sharding = Batch._make([by_rows, by_rows, self.everywhere, self.everywhere])

        self.start = jax.jit(self._start, out_shardings=state)
        self.step = jax.jit(self._step, out_shardings=(state, self.everywhere), donate_argnums=0)
        self.validate = jax.jit(self._validate, out_shardings=self.everywhere)

    def batch_shapes(self) -> Batch:
        def array(dtype: type, *shape: int, shared: bool = False) -> Any:
            sharding = self.batch_sharding.negatives if shared else self.batch_sharding.rows
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        cells, width = (self.config.train.rows, self.config.train.row_length), self.blueprint.vector_width
        negatives = pool_count(self.blueprint.domains), self.config.negatives
        return Batch(
            Rows(array(np.float16, *cells, width), *[array(np.int32, *cells)] * 5),
            Targets(
                array(np.float16, *cells, width),
                array(np.uint32, *cells),
                array(bool, *cells),
                array(np.int32, cells[0]),
            ),
            Concepts(array(np.float16, *negatives, width, shared=True), array(np.uint32, *negatives, shared=True)),
            array(np.uint32, shared=True),
        )

    def _start(self, given: Weights, longest_window: int, seed: int) -> State:
        """Step 0. The `given` weights replace random ones as far as they reach: a domain table may have grown."""
        weights = self.blueprint.initial_weights(seed)
        for name in sorted(weights.keys() & given.keys()):
            weights[name] = jax.lax.dynamic_update_slice(weights[name], given[name], (0,) * given[name].ndim)
        optimizer = self._adam.init({name: weights[name] for name in self.blueprint.trainable})
        return State(jnp.int32(0), weights, optimizer, jnp.int32(longest_window))

    def loss(self, weights: Weights, batch: Batch, *seeds: Array | int) -> tuple[Array, Tally]:
        return objective(self.blueprint.build(weights), batch, self.config, Noise(batch.seed, *seeds))

    def gradients(self, weights: Weights, batch: Batch, step: Array) -> tuple[Weights, Tally]:
        trained = {name: weights[name] for name in self.blueprint.trainable}

        def of_part(part: Batch, number: Array | int) -> tuple[Weights, Tally]:
            def loss(trained: Weights) -> tuple[Array, Tally]:
                value, tally = self.loss(weights | trained, part, step, number)
                return value * part.rows.predicting.sum() / jnp.maximum(batch.rows.predicting.sum(), 1), tally

            return jax.grad(loss, has_aux=True)(trained)

        return self._summed(of_part, batch)

    def _summed(self, function: Callable[[Batch, Array | int], Sum], batch: Batch) -> Sum:
        """`function` over the `train.accumulate` parts of a batch, one after another, added up."""
        parts = self.config.train.accumulate
        if parts == 1:
            return function(batch, 0)

        def of_part(number: Array | int) -> Sum:
            # One of every few neighbouring rows, which a device already holds. Which one varies, as domains alternate.
            groups = len(batch.rows.vectors) // parts
            picks = (number + (Noise().uniform((groups,)) * parts).astype(jnp.int32)) % parts
            pick = jax.vmap(lambda group, row: group[row])
            rows, targets = jax.tree.map(lambda a: pick(a.reshape(groups, parts, *a.shape[1:]), picks), batch[:2])
            return function(batch._replace(rows=rows, targets=targets), number)

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_part, 0))
        return jax.lax.fori_loop(0, parts, lambda number, total: jax.tree.map(jnp.add, total, of_part(number)), nothing)

    def _step(self, state: State, batch: Batch) -> tuple[State, Tally]:
        train = self.config.train
        gradients, tally = self.gradients(state.weights, batch, state.step)
        norm = optax.tree.norm(gradients)
        clipped = optax.tree.scale(train.clip / jnp.maximum(norm, train.clip), gradients)
        updates, optimizer = self._adam.update(clipped, state.optimizer)
        rate = learning_rate(state.step, train)
        weights = dict(state.weights)
        for name, update in updates.items():
            decay = train.weight_decay if update.ndim > 1 else 0.0
            weights[name] -= rate * (update + decay * weights[name])
        tally |= Tally.of(
            jnp.ones(()), gradient_norm=norm, learning_rate=rate, packing_efficiency=batch.rows.real.mean()
        )
        longest = jnp.maximum(state.longest_window, batch.rows.position.max() + 1)
        return State(state.step + 1, weights, optimizer, longest), tally

    def _validate(self, weights: Weights, batch: Batch) -> Tally:
        network = self.blueprint.build(weights)
        return self._summed(lambda part, _: objective(network, part, self.config)[1], batch)
