"""The training step, top to bottom: corrupt the context, run the network, add up the losses, update the weights."""

import functools
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from data_prep.errors import UserError
from vmmoe_jax import prng
from vmmoe_jax.config import Config
from vmmoe_jax.heads import PerPosition, SomeRows, Targets
from vmmoe_jax.kernels import Placement, cpu_matmul
from vmmoe_jax.metrics import Metrics, averages
from vmmoe_jax.model.definition import ModelDef, NetworkDef, Weights
from vmmoe_jax.model.inputs import Batch, Inputs
from vmmoe_jax.model.layers import Vectors
from vmmoe_jax.model.moe import routing_loss
from vmmoe_jax.model.network import Network
from vmmoe_jax.registry import HEADS, LOSSES
from vmmoe_jax.training.batches import batch_shapes
from vmmoe_jax.training.cpu_compiler import cpu_options
from vmmoe_jax.training.hardware import product_type
from vmmoe_jax.training.optimizers import Schedule, optimizer_for
from vmmoe_jax.training.sharding import ROWS, shard_like, weight_shapes

_OWN_PREDICTION_STEPS = 4  # of the flow: scheduled sampling needs only a rough sample
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": cpu_matmul.COMPILER_OPTIONS,
    # XLA would join products that share an operand, and then copy each one's result out of the whole.
    "gpu": {"xla_gpu_dot_merger_threshold_mb": 0},
}

# From a model, a batch and RNG streams to a mean over `batch.loss_mask`, and metrics. Validation gives no streams.
LossFunction = Callable[[Any, Any, nnx.Rngs | None], tuple[Float[Array, ""], Metrics]]


def next_concept_loss(network: Network, batch: Batch, rngs: nnx.Rngs | None) -> tuple[Float[Array, ""], Metrics]:
    """Neither padding nor the way that windows were packed changes any term."""
    config, normalise = network.config, network.normaliser
    context = normalise(batch.inputs.vectors)
    if rngs is not None:
        context = corrupt_context(context, batch.inputs, network, rngs)
    outputs, _ = network(batch.inputs, normalised=context)

    targets = Targets(normalise(batch.targets), normalise(batch.negatives), batch, rngs is not None, network.placement)
    losses, logged = [], dict[str, Array]()
    for name in network.head_names:
        loss, own = network.heads[name].loss(outputs.heads[name], outputs, targets)
        losses.append(_per_position(loss, batch, f"the head '{name}'"))
        logged |= own if name in HEADS.built_in else {f"{name}/{key}": v for key, v in {"loss": loss, **own}.items()}
    for name, weight in config.loss.extra.items():
        logged[f"{name}/loss"] = _per_position(LOSSES[name](outputs, targets, config), batch, f"the loss '{name}'")
        losses.append(weight * logged[f"{name}/loss"])

    metrics = averages(batch.loss_mask, loss=sum(losses[1:], losses[0]), **logged)
    auxiliary, routing = routing_loss(outputs.routing, batch.inputs, outputs.mask, config)
    total = metrics["loss"].compute() + auxiliary
    metrics |= routing | averages(batch.loss_mask.sum(), loss=total)
    return total, metrics | ({} if rngs is None else averages(1, packing_efficiency=batch.inputs.real.mean()))


def _per_position(loss: Any, batch: Batch, whose: str) -> PerPosition:
    """A loss of another shape might broadcast against the mask, and count padding unnoticed."""
    if (shape := getattr(loss, "shape", None)) != batch.loss_mask.shape:
        raise UserError(f"{whose} must give one loss for each position, {batch.loss_mask.shape}, not {shape}")
    return loss


def corrupt_context(vectors: Vectors, inputs: Inputs, network: Network, rngs: nnx.Rngs) -> Vectors:
    """Scheduled sampling, noise and dropout, against exposure bias. As in generation, what is given stays clean."""
    train, generated = network.config.train, (inputs.position > (inputs.remaining > 0))[..., None]

    def some(share: float) -> Array:
        return generated & rngs.bernoulli(share, generated.shape)

    if train.own_predictions:
        twin = nnx.clone(network)
        twin.eval()
        outputs, _ = twin(inputs, normalised=vectors)
        own = outputs.heads["mean"]
        if "sample" in twin.heads:
            noise = rngs.normal(vectors.shape)
            own = twin.heads["sample"].sample(outputs.heads["sample"], noise, None, _OWN_PREDICTION_STEPS)
        own = jax.lax.stop_gradient(twin.normaliser(twin.normaliser.stretch(twin.normaliser.undo(own))))
        vectors = jnp.where(some(train.own_predictions), jnp.roll(own, 1, axis=1), vectors)
    if train.context_noise:
        vectors += (generated * train.context_noise * rngs.normal(vectors.shape)).astype(vectors.dtype)
    if train.context_dropout:
        vectors = jnp.where(some(train.context_dropout), 0, vectors)
    return vectors


class TrainState(NamedTuple):
    """All that a resumed run needs. It holds no RNG state: each step's keys come from the seed and the step."""

    step: Int[Array, ""]
    weights: Weights
    optimizer: optax.OptState
    longest_window: Int[Array, ""]  # met so far, which bounds the window at inference


class Task:
    """A model, its loss and its optimiser, compiled for a mesh. It needs no data, only the shapes of a batch.

    A batch has a `loss_mask` and a `longest_window`. Devices and accumulation divide the arrays that have `ROWS`.
    """

    def __init__(self, config: Any, model_def: ModelDef, loss: LossFunction, batch_shapes: Any) -> None:
        self.config, self.model_def, self.loss, self.batch_shapes = config, model_def, loss, batch_shapes
        self.mesh = jax.tree.leaves(batch_shapes)[0].sharding.mesh
        self.schedule = Schedule.of(config.train)
        weights = weight_shapes(model_def, self.mesh)
        platform = self.mesh.devices.flat[0].platform if isinstance(self.mesh, Mesh) else ""
        once = cpu_options(platform, model_def.parameters(), brief=True)
        self.state_shapes = shard_like(jax.eval_shape(self._new_state, weights, 0), weights, self.mesh)

        state = jax.tree.map(lambda leaf: leaf.sharding, self.state_shapes)
        everywhere = NamedSharding(self.mesh, P())
        self.init = jax.jit(self._init, out_shardings=state, compiler_options=once)
        jit = functools.partial(jax.jit, compiler_options=_COMPILER_OPTIONS.get(platform))
        train_step, eval_step = self._train_step, self._eval_step
        if platform == "cpu":
            bf16 = product_type(config.train, platform) == "bfloat16"
            train_step, eval_step = (cpu_matmul.with_cpu_products(step, bf16=bf16) for step in (train_step, eval_step))
        self.train_step = jit(train_step, out_shardings=(state, everywhere), donate_argnums=0)
        self.eval_step = jit(eval_step, out_shardings=everywhere)

    def _train_step(self, state: TrainState, batch: Any, seed: Array, schedule: Schedule) -> tuple[TrainState, Metrics]:
        gradients, metrics, variables = self.gradients(state.weights, batch, prng.key(seed, state.step))
        parameters = self._parameters(state.weights)
        update = optimizer_for(self.config, self.model_def, schedule).update
        updates, optimizer = update(gradients, state.optimizer, parameters)
        weights = variables | optax.apply_updates(parameters, updates)

        metrics |= averages(1, gradient_norm=optax.tree.norm(gradients), learning_rate=schedule(state.step))
        longest_window = jnp.maximum(state.longest_window, batch.longest_window)
        return TrainState(state.step + 1, weights, optimizer, longest_window), metrics

    def gradients(self, weights: Weights, batch: Any, key: Array) -> tuple[Weights, Metrics, Weights]:
        """Also gives the variables that are not parameters, as the forward pass left them."""

        def loss(parameters: Weights, variables: Weights, part: Any, number: Array | int) -> tuple[Array, Any]:
            for_model, for_loss = jax.random.split(jax.random.fold_in(key, number))
            model = self.model_def.merge(parameters | variables, for_model)
            value, metrics = self.loss(model, part, nnx.Rngs(for_loss))
            share, updated = part.loss_mask.sum() / batch.loss_mask.sum().clip(min=1), self.model_def.weights_of(model)
            return value * share, (metrics, {name: updated[name] for name in variables})

        def of_part(variables: Weights, part: Any, number: Array | int) -> tuple[Weights, tuple[Weights, Metrics]]:
            gradients, (metrics, variables) = jax.grad(loss, has_aux=True)(parameters, variables, part, number)
            return variables, (gradients, metrics)

        parameters = self._parameters(weights)
        variables = {name: weight for name, weight in weights.items() if name not in parameters}
        variables, (gradients, metrics) = self._accumulate(of_part, variables, batch)
        return gradients, metrics, variables

    def _eval_step(self, weights: Weights, batch: Any) -> Metrics:
        def of_part(_: None, part: Any, __: Array | int) -> tuple[None, Metrics]:
            return None, self.loss(self.model_def.merge(weights), part, None)[1]

        return self._accumulate(of_part, None, batch)[1]

    def _accumulate(self, function: Callable[..., tuple[Any, Any]], carry: Any, batch: Any) -> tuple[Any, Any]:
        """Runs `function(carry, part, number)` over `train.accumulate` parts of a batch, and adds up its results."""
        parts = self.config.train.accumulate
        if parts == 1:
            return function(carry, batch, 0)
        divided = jax.tree.map(lambda like: like.sharding.spec == ROWS, self.batch_shapes)
        groups = len(next(compress(jax.tree.leaves(batch), jax.tree.leaves(divided)))) // parts

        def of_part(carry: Any, number: Array | int) -> tuple[Any, Any]:
            # Which of a group's rows comes first varies, as domains alternate.
            picks = (number + jax.random.randint(prng.key(0), (groups,), 0, parts)) % parts
            take = SomeRows(picks, parts).take
            part = jax.tree.map(lambda array, by_rows: take(array) if by_rows else array, batch, divided)
            return function(carry, part, number)

        def add(number: Array, so_far: tuple[Any, Any]) -> tuple[Any, Any]:
            carry, result = of_part(so_far[0], number)
            return carry, optax.tree.add(so_far[1], result)

        return jax.lax.fori_loop(0, parts, add, (carry, optax.tree.zeros_like(jax.eval_shape(of_part, carry, 0)[1])))

    def _init(self, given: Weights, longest_window: int, seed: int) -> TrainState:
        """Step 0. The `given` weights replace random ones as far as they reach: a domain table may have grown."""
        weights = self.model_def.init(seed)
        for name in sorted(weights.keys() & given.keys()):
            weights[name] = jax.lax.dynamic_update_slice(weights[name], given[name], (0,) * given[name].ndim)
        return self._new_state(weights, longest_window)

    def _new_state(self, weights: Weights, longest_window: int) -> TrainState:
        optimizer = optimizer_for(self.config, self.model_def, self.schedule).init(self._parameters(weights))
        return TrainState(jnp.int32(0), weights, optimizer, jnp.int32(longest_window))

    def _parameters(self, weights: Weights) -> Weights:
        return {name: weights[name] for name in self.model_def.trainable}


class NextConceptTask(Task):
    config: Config
    model_def: NetworkDef

    def __init__(
        self, config: Config, mesh: Mesh | AbstractMesh, placement: Placement, *, vector_width: int, domains: int = 1
    ) -> None:
        sizes = {"vector_width": vector_width, "domains": domains}
        model_def = NetworkDef(config, **sizes, placement=placement)
        super().__init__(config, model_def, next_concept_loss, batch_shapes(config, mesh, **sizes))
