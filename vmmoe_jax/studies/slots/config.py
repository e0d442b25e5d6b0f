"""The settings of a thought-slot autoencoder. Importing this costs nothing."""

from dataclasses import dataclass, field
from typing import Any

from data_prep.errors import UserError
from vmmoe_jax.config import Sections, TrainConfig
from vmmoe_jax.settings import Count, Few, Overrides, Rate, Share, Size, Weight, parse_overrides

# Of `TrainConfig`, only the keys that are named here mean anything to this task.
_TRAIN = {
    "train.steps": 4000,
    "train.seed": 0,
    "train.rows": 32,
    "train.precision": "float32",
    "train.learning_rate": 5e-3,
    "train.warmup": 0.05,
    "train.weight_decay": 0.01,
    "train.clip": 1.0,
    "train.context_dropout": 0.15,
    "train.log_every": 100,
    "train.validate_every": 500,
    "train.validation_batches": 8,
    "train.checkpoint_every": 500,
    "train.checkpoint_minutes": 15.0,
}
RECIPES: dict[str, dict[str, Any]] = {
    "scaled": {},
    "reference": {
        "model.slots": 1,
        "model.slot_width": 64,
        "model.heads": 4,
        "model.positions": False,
        "loss.parallel_share": 0.0,
    },
}
# The ways to decode, by the autoencoder's names for them.
MODES = {
    "teacher_forced": "teacher-forced",
    "quantised": "free-running, quantised",
    "raw": "free-running, raw",
    "parallel": "parallel",
}


@dataclass(frozen=True)
class SlotModel:
    slots: Few = 32
    slot_width: Size = 32
    width: Size = 64
    heads: Count = 2
    layers: Few = 1  # on each side
    inducing_points: Count = 4
    positions: bool = True  # whether each token state is told its place
    max_tokens: Count = 32  # a text's budget, as the encoder counts it

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"model.heads={self.heads} does not divide model.width={self.width}")


@dataclass(frozen=True)
class SlotLoss:
    cross_entropy: Weight = 0.2
    cosine: Weight = 1.0
    label_smoothing: Rate = 0.1
    negatives: Count = 512  # tokens that stand for the vocabulary in a training step's softmax
    parallel_share: Share = 0.25  # of training texts, to be rebuilt with no earlier token in sight


@dataclass(frozen=True)
class SlotData:
    training_texts: Count = 100_000
    held_out_texts: Count = 1_000


@dataclass(frozen=True)
class SlotConfig(Sections):
    model: SlotModel = field(default_factory=SlotModel)
    loss: SlotLoss = field(default_factory=SlotLoss)
    data: SlotData = field(default_factory=SlotData)
    train: TrainConfig = field(default_factory=TrainConfig)

    @classmethod
    def kinds(cls) -> dict[str, Any]:
        return {key: kind for key, kind in super().kinds().items() if key in _TRAIN or not key.startswith("train.")}

    @classmethod
    def of(cls, recipe: str, overrides: Overrides = ()) -> "SlotConfig":
        return cls.from_flat(_TRAIN | RECIPES[recipe] | parse_overrides(overrides, example="train.steps=500"))
