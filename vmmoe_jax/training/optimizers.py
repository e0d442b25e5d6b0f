"""The learning-rate schedule, and the optimisers that `train.optimizer` can name."""

from typing import Any

import jax.numpy as jnp
import optax

from vmmoe_jax.config import Config, TrainConfig
from vmmoe_jax.model.definition import ModelDef
from vmmoe_jax.registry import OPTIMIZERS


def optimizer_for(config: Config, model: ModelDef) -> optax.GradientTransformation:
    optimizer = OPTIMIZERS[config.train.optimizer](config, learning_rate(config.train), model)
    return optax.chain(_clip_by_global_norm(config.train.clip), optimizer)


def _clip_by_global_norm(limit: float) -> optax.GradientTransformation:
    """By a multiplication, which XLA fuses into the update. Optax's own divides, and that takes a pass over memory."""
    return optax.stateless(lambda g, _: optax.tree.scale(limit / jnp.maximum(optax.tree.norm(g), limit), g))


def learning_rate(train: TrainConfig) -> optax.Schedule:
    """Linear warm-up, then cosine decay. Unlike optax's own, the first step's rate is above zero."""
    warmup = int(train.warmup * train.steps)
    decay = optax.cosine_decay_schedule(train.learning_rate, max(train.steps - warmup, 1), alpha=train.final_rate)

    def schedule(step: Any) -> Any:
        return decay(jnp.maximum(step - warmup, 0)) * jnp.minimum((step + 1) / (warmup + 1), 1)

    return schedule


def adamw(config: Config, learning_rate: optax.Schedule, model: ModelDef) -> optax.GradientTransformation:
    train = config.train
    return optax.adamw(learning_rate, train.beta1, train.beta2, weight_decay=train.weight_decay, mask=model.matrices)


def muon(config: Config, learning_rate: optax.Schedule, model: ModelDef) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for the blocks' linear layers and each expert, and AdamW for the rest.

    Its updates are scaled to AdamW's size (Liu et al., 2025), so that one learning rate serves both.
    """
    hidden = {
        name: name.startswith("blocks.") and (name.endswith(".kernel") or "experts" in model.axes[name])
        for name in model.trainable
    }
    sides = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    train = config.train
    updates = optax.contrib.muon(
        learning_rate,
        adam_b1=train.beta1,
        adam_b2=train.beta2,
        muon_weight_dimension_numbers={name: sides if is_hidden else None for name, is_hidden in hidden.items()},
        consistent_rms=0.2,
    )
    # Its own weight decay takes no mask on the AdamW side, and would shrink the norms' scales.
    decay = optax.add_decayed_weights(lambda step: -train.weight_decay * learning_rate(step), model.matrices)
    return optax.chain(updates, decay)
