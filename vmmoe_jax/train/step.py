"""The compiled programs of a run: its start, a training step and a validation step."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from vmmoe_jax.config import Config, TrainConfig
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.kernels.placement import ROWS
from vmmoe_jax.model.blueprint import Blueprint, Weights
from vmmoe_jax.train.next_concept import NextConcept
from vmmoe_jax.train.tally import Tally
from vmmoe_jax.train.task import Objective

Batch = Any  # a tree of arrays, as the objective shapes it
Sum = TypeVar("Sum")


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


class Programs:
    def __init__(self, objective: Objective) -> None:
        self.objective, self.train, self.batch_shapes = objective, objective.train, objective.batch_shapes
        placement = objective.blueprint.placement
        self._adam = optax.scale_by_adam(b2=0.95)

        def sharded(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            # The optimiser's moments carry their weight's name, and so get its sharding.
            sharding = placement.weight_sharding(jax.tree_util.keystr(path), leaf.shape)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        self.state_shapes = jax.tree.map_with_path(sharded, jax.eval_shape(self._start, {}, 0, 0))
        state = jax.tree.map(lambda leaf: leaf.sharding, self.state_shapes)
        self.everywhere = placement.sharding(P())
        self.batch_sharding = jax.tree.map(lambda leaf: leaf.sharding, self.batch_shapes())

        self.start = jax.jit(self._start, out_shardings=state)
        self.step = jax.jit(self._step, out_shardings=(state, self.everywhere), donate_argnums=0)
        self.validate = jax.jit(self._validate, out_shardings=self.everywhere)

    def _start(self, given: Weights, longest_window: int, seed: int) -> State:
        """Step 0. The `given` weights replace random ones as far as they reach: a domain table may have grown."""
        weights = self.objective.blueprint.initial_weights(seed)
        for name in sorted(weights.keys() & given.keys()):
            weights[name] = jax.lax.dynamic_update_slice(weights[name], given[name], (0,) * given[name].ndim)
        optimizer = self._adam.init({name: weights[name] for name in self.objective.blueprint.trainable})
        return State(jnp.int32(0), weights, optimizer, jnp.int32(longest_window))

    def loss(self, weights: Weights, batch: Batch, *seeds: Array | int) -> tuple[Array, Tally]:
        network = self.objective.blueprint.build(weights)
        return self.objective.loss(network, batch, Noise(self.objective.seed(batch), *seeds))

    def gradients(self, weights: Weights, batch: Batch, step: Array) -> tuple[Weights, Tally]:
        trained = {name: weights[name] for name in self.objective.blueprint.trainable}

        def of_part(part: Batch, number: Array | int) -> tuple[Weights, Tally]:
            def loss(trained: Weights) -> tuple[Array, Tally]:
                value, tally = self.loss(weights | trained, part, step, number)
                return value * self.objective.count(part) / jnp.maximum(self.objective.count(batch), 1), tally

            return jax.grad(loss, has_aux=True)(trained)

        return self._summed(of_part, batch)

    def _summed(self, function: Callable[[Batch, Array | int], Sum], batch: Batch) -> Sum:
        """`function` over the `train.accumulate` parts of a batch, one after another, added up."""
        parts = self.train.accumulate
        if parts == 1:
            return function(batch, 0)

        divided = jax.tree.map(lambda sharding: sharding.spec == ROWS, self.batch_sharding)
        groups = len(next(compress(jax.tree.leaves(batch), jax.tree.leaves(divided)))) // parts

        def of_part(number: Array | int) -> Sum:
            # One of every few neighbouring rows, which a device already holds. Which one varies, as domains alternate.
            picks = (number + (Noise().uniform((groups,)) * parts).astype(jnp.int32)) % parts
            pick = jax.vmap(lambda group, row: group[row])

            def part(array: Array, by_rows: bool) -> Array:
                return pick(array.reshape(groups, parts, *array.shape[1:]), picks) if by_rows else array

            return function(jax.tree.map(part, batch, divided), number)

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_part, 0))
        return jax.lax.fori_loop(0, parts, lambda number, total: jax.tree.map(jnp.add, total, of_part(number)), nothing)

    def _step(self, state: State, batch: Batch) -> tuple[State, Tally]:
        train = self.train
        gradients, tally = self.gradients(state.weights, batch, state.step)
        norm = optax.tree.norm(gradients)
        clipped = optax.tree.scale(train.clip / jnp.maximum(norm, train.clip), gradients)
        updates, optimizer = self._adam.update(clipped, state.optimizer)
        rate = learning_rate(state.step, train)
        weights = dict(state.weights)
        for name, update in updates.items():
            decay = train.weight_decay if update.ndim > 1 else 0.0
            weights[name] -= rate * (update + decay * weights[name])
        tally |= Tally.of(jnp.ones(()), gradient_norm=norm, learning_rate=rate, **self.objective.about(batch))
        longest = jnp.maximum(state.longest_window, self.objective.longest_window(batch))
        return State(state.step + 1, weights, optimizer, longest), tally

    def _validate(self, weights: Weights, batch: Batch) -> Tally:
        network = self.objective.blueprint.build(weights)
        return self._summed(lambda part, _: self.objective.loss(network, part, None)[1], batch)


class Trainer(Programs):
    """Those of next-concept training with no data set, for planning and timing."""

    def __init__(self, config: Config, blueprint: Blueprint) -> None:
        self.config, self.blueprint = config, blueprint
        super().__init__(NextConcept(config, blueprint))
