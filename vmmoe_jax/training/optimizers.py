"""The learning-rate schedule, and the optimisers that `train.optimizer` can name."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from vmmoe_jax.config import Config, TrainConfig
from vmmoe_jax.model.definition import ModelDef
from vmmoe_jax.registry import OPTIMIZERS


class Schedule(NamedTuple):
    """Linear warm-up, then cosine decay. A step takes it as data, so a new rate or length compiles nothing."""

    peak: Any
    final_share: Any
    warmup_steps: Any
    decay_steps: Any

    @classmethod
    def of(cls, train: TrainConfig) -> "Schedule":
        warmup = int(train.warmup * train.steps)
        return cls._make(map(np.float32, (train.learning_rate, train.final_rate, warmup, max(train.steps - warmup, 1))))

    def __call__(self, step: Any) -> Any:
        """Unlike in optax's own, the first step's rate is above zero."""
        decay = optax.cosine_decay_schedule(self.peak, 1, alpha=self.final_share)
        rising = jnp.minimum((step + 1) / (self.warmup_steps + 1), 1)
        return rising * decay(jnp.maximum(step - self.warmup_steps, 0) / self.decay_steps)


def optimizer_for(config: Config, model: ModelDef, schedule: Schedule) -> optax.GradientTransformation:
    optimizer = OPTIMIZERS[config.train.optimizer](config, schedule, model)
    return optax.chain(_clip_by_global_norm(config.train.clip), optimizer)


def _clip_by_global_norm(limit: float) -> optax.GradientTransformation:
    """By a multiplication, which XLA fuses into the update. Optax's own divides, and that takes a pass over memory."""
    return optax.stateless(lambda g, _: optax.tree.scale(limit / jnp.maximum(optax.tree.norm(g), limit), g))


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
