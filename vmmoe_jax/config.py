"""A run's settings: frozen dataclasses, filled from a preset or YAML file and `key=value` overrides."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, Self, get_type_hints

from data_prep.errors import UserError
from vmmoe_jax.settings import (
    Count,
    Natural,
    Positive,
    Rate,
    Share,
    Weight,
    checked_settings,
    parse_overrides,
    parse_yaml,
)

Platform = Literal["cpu", "gpu", "tpu"]

# What runs and bundles of format 1 are like, in the keys that they lack and whose defaults would change them.
FORMAT_1 = {"model.reranker": False, "model.sample_head": False, "model.endings": False, "loss.clustering": 0.0}


@dataclass(frozen=True)
class ModelConfig:
    width: Count = 256
    layers: Count = 2
    heads: Count = 4
    experts: Count = 8
    top_k: Count = 2
    expert_width: Count = 256
    clusters: Count = 2
    router: Literal["softmax", "xmoe"] = "softmax"
    shared_expert: bool = False
    mixers: tuple[Literal["attention", "mamba"], ...] = ("attention",)  # repeated over the layers
    state_width: Count = 32
    max_window: Count = 256
    positions: bool = True
    segments: bool = True
    whiten: bool = True
    copy_path: bool = True
    rank_head: bool = True
    reranker: bool = True
    sample_head: bool = True
    sample_width: Count = 384
    endings: bool = True

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"model.heads={self.heads} does not divide model.width={self.width}")
        if 1 < self.experts < self.top_k:
            raise UserError(f"model.top_k={self.top_k} is more than model.experts={self.experts}")
        if not self.mixers:
            raise UserError("model.mixers needs at least one of attention and mamba, such as [mamba,attention]")

    @property
    def active_experts(self) -> int:
        return min(self.top_k, self.experts)

    @property
    def cluster_count(self) -> int:
        return min(self.clusters, self.experts)

    @property
    def cluster_of_expert(self) -> list[int]:
        """Neighbouring experts, in clusters whose sizes differ by one at most."""
        return [expert * self.cluster_count // self.experts for expert in range(self.experts)]

    @property
    def reranks(self) -> bool:
        return self.rank_head and self.reranker


@dataclass(frozen=True)
class LossConfig:
    squared: Weight = 10.0
    cosine: Weight = 0.0
    rank: Weight = 3.0
    rerank: Weight = 1.0
    sample: Weight = 1.0
    end: Weight = 1.0
    balance: Weight = 0.01
    diversity: Weight = 0.01
    clustering: Weight = 0.01
    cluster_gap: Weight = 0.0
    negatives: Count = 1024


@dataclass(frozen=True)
class CurriculumConfig:
    windows: tuple[tuple[Count, ...], ...] = ((8, 16, 32), (32, 64), (64, 128, 256))
    switch_at: tuple[Weight, ...] = (0.1, 0.25)
    unit: Literal["share", "epoch"] = "share"

    def __post_init__(self) -> None:
        if not all(self.windows) or len(self.switch_at) != len(self.windows) - 1:
            raise UserError("curriculum.windows needs one list of lengths more than curriculum.switch_at has entries")
        if sorted(self.switch_at) != list(self.switch_at):
            raise UserError("curriculum.switch_at must be in rising order")
        if self.unit == "share" and max(self.switch_at, default=0) > 1:
            raise UserError("curriculum.switch_at holds shares of the run, up to 1, unless curriculum.unit=epoch")


@dataclass(frozen=True)
class TrainConfig:
    steps: Count = 1000
    seed: Natural = 0
    rows: Count = 8
    row_length: Count = 256
    precision: Literal["float32", "bfloat16"] = "float32"
    learning_rate: Positive = 1e-3
    warmup: Share = 0.05
    weight_decay: Weight = 0.1
    clip: Positive = 1.0
    dropout: Rate = 0.1
    expert_dropout: Rate = 0.0
    context_dropout: Rate = 0.0
    context_noise: Weight = 0.0
    own_predictions: Rate = 0.0
    ending_share: Rate = 0.15
    domain_balance: Share = 0.0
    domain_weights: dict[str, Weight] = field(default_factory=dict, hash=False)
    tag_dropout: Share = 0.2
    log_every: Count = 20
    validate_every: Count = 200
    validation_batches: Count = 8
    checkpoint_every: Count = 200
    checkpoint_minutes: Positive = 15.0
    accumulate: Count = 1
    remat: bool = False


@dataclass(frozen=True)
class MeshConfig:
    platform: Literal["any", "cpu", "gpu", "tpu"] = "any"
    data: Natural = 0  # 0 takes every device that the other two axes leave
    fsdp: Count = 1
    expert: Count = 1


@dataclass(frozen=True)
class Sections:
    """Settings in sections, each a dataclass of its own."""

    @classmethod
    def kinds(cls) -> dict[str, Any]:
        return {
            f"{section}.{name}": kind
            for section, settings_class in get_type_hints(cls).items()
            for name, kind in get_type_hints(settings_class, include_extras=True).items()
        }

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return {key: attrgetter(key)(self) for key in self.kinds()}

    @classmethod
    def from_flat(cls, settings: Mapping[str, Any]) -> Self:
        sections = get_type_hints(cls)
        values: dict[str, dict[str, Any]] = {section: {} for section in sections}
        for key, value in checked_settings(settings, cls.kinds()).items():
            section, name = key.split(".")
            values[section][name] = value
        return cls(**{section: sections[section](**values[section]) for section in sections})


@dataclass(frozen=True)
class Config(Sections):
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)

    def __post_init__(self) -> None:
        if (longest := self.longest_window) > self.model.max_window:
            raise UserError(f"curriculum.windows reach {longest}, past model.max_window={self.model.max_window}")
        sizes = Counter(self.model.cluster_of_expert).values()
        if sum(size - int(self.train.expert_dropout * size) for size in sizes) < self.model.active_experts:
            raise UserError(f"train.expert_dropout leaves fewer experts than model.top_k={self.model.top_k}")

    @property
    def longest_window(self) -> int:
        return min(max(map(max, self.curriculum.windows)), self.train.row_length)

    @property
    def negatives(self) -> int:
        """In a batch. Without a rank head none is used, and one keeps the arrays from being empty."""
        return self.loss.negatives if self.model.rank_head else 1


def stored_model_config(settings: Mapping[str, Any]) -> ModelConfig:
    """From a bundle's record, of any format."""
    given = FORMAT_1 | {f"model.{name}": value for name, value in settings.items()}
    return Config.from_flat(given | {"train.row_length": 1}).model  # rows that fit any model's window


def presets() -> list[str]:
    names = (entry.name for entry in resources.files("configs").iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def load_config(preset_or_file: str, overrides: Sequence[str] = ()) -> Config:
    if preset_or_file in presets():
        content = resources.files("configs").joinpath(f"{preset_or_file}.yaml").read_bytes()
    elif Path(preset_or_file).is_file():
        content = Path(preset_or_file).read_bytes()
    else:
        raise UserError(f"'{preset_or_file}' is neither a YAML file nor a preset ({', '.join(presets())})")
    document = parse_yaml(content, preset_or_file)
    if not isinstance(document, dict):
        raise UserError(f"{preset_or_file} holds no settings: it needs sections such as 'model:' and 'train:'")
    return Config.from_flat(_flatten(document) | parse_overrides(overrides, example="train.steps=100"))


def _flatten(document: Mapping[Any, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for section, content in document.items():
        if isinstance(content, dict):
            settings |= {f"{section}.{name}": value for name, value in content.items()}
        elif content is not None:
            settings[str(section)] = content
    return settings
