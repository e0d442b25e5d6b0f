"""A run's settings: frozen dataclasses, filled from a preset or YAML file and `key=value` overrides.

The keys of a head stand in its own file, as do those of a plug-in.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from importlib import resources
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, Self, get_type_hints

from data_prep.errors import UserError
from vmmoe_jax.registry import HEADS, LOSSES, MIXERS, OPTIMIZERS, ROUTERS
from vmmoe_jax.settings import (
    Count,
    Depth,
    Few,
    Natural,
    Overrides,
    Positive,
    Rate,
    Share,
    Size,
    Weight,
    checked_settings,
    declared_keys,
    parse_overrides,
    parse_yaml,
)

Platform = Literal["cpu", "gpu", "tpu"]
Matmul = Literal["looped", "batched", "mosaic", "ragged_dot", "megablox"]
Attention = Literal["xla", "cudnn"]
Dispatch = Literal["ragged_all_to_all", "all_gather"]


@dataclass(frozen=True)
class ModelConfig:
    width: Size = 256
    layers: Depth = 2  # with none, the heads read the embedded concepts: a control
    heads: Few = 4
    experts: Few = 8
    top_k: Few = 2
    expert_width: Size = 256
    clusters: Few = 2
    router: str = "softmax"
    router_temperature: Positive = 0.3  # X-MoE's: fixed in the losses, and where that of the gates starts
    shared_expert: bool = False
    mixers: tuple[str, ...] = ("attention",)  # repeated over the layers
    state_width: Size = 32
    max_window: Size = 256
    positions: bool = True
    segments: bool = True
    whiten: bool = True
    whitening_shrinkage: Share = 0.3  # keeps whitening from inflating the directions that hold only noise
    endings: bool = True
    mean_head: str = "mean"
    rank_head: bool | str = True  # or the name of a registered head to take its place
    sample_head: bool | str = True
    extra_heads: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"model.heads={self.heads} does not divide model.width={self.width}")
        if 1 < self.experts < self.top_k:
            raise UserError(f"model.top_k={self.top_k} is more than model.experts={self.experts}")
        if not self.mixers:
            raise UserError("model.mixers needs at least one of attention and mamba, such as [mamba,attention]")
        if taken := set(self.extra_heads) & set(HEADS.built_in):
            raise UserError(f"model.extra_heads is for plug-ins: choose '{min(taken)}' with model.{min(taken)}_head")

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
    def output_heads(self) -> dict[str, str]:
        """In the order in which they run: the name that each goes by in the model, and in the registry."""
        chosen = {"mean": self.mean_head, "rank": self.rank_head, "sample": self.sample_head}
        heads = {role: name if isinstance(name, str) else role for role, name in chosen.items() if name is not False}
        return heads | {name: name for name in self.extra_heads}


@dataclass(frozen=True)
class LossConfig:
    balance: Weight = 0.01
    diversity: Weight = 0.01
    clustering: Weight = 0.01
    cluster_gap: Weight = 0.0
    negatives: Size = 1024
    other_domains: Positive = 0.1  # negatives from any domain, for each one from the row's own
    extra: dict[str, Weight] = field(default_factory=dict, hash=False)  # registered losses, and their weights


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
    rows: Size = 8
    row_length: Size = 256
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    optimizer: str = "adamw"
    learning_rate: Positive = 1e-3
    warmup: Share = 0.05
    final_rate: Share = 0.05  # as a share of the peak
    beta1: Rate = 0.9
    beta2: Rate = 0.95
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
    shuffle_buffer: Count = 2**19  # concepts, for every 64 rows of a batch. Less data is shuffled whole
    log_every: Count = 20
    validate_every: Count = 200
    validation_batches: Count = 8
    checkpoint_every: Count = 200
    checkpoint_minutes: Positive = 15.0
    accumulate: Size = 1
    remat: bool = False
    scan_layers: bool = False

    @property
    def accelerator_type(self) -> str:
        """Of activations and products on a GPU or TPU."""
        return "float32" if self.precision == "auto" else self.precision


@dataclass(frozen=True)
class MeshConfig:
    platform: Literal["any", "cpu", "gpu", "tpu"] = "any"
    data: Natural = 0  # 0 takes every device that the other two axes leave
    fsdp: Count = 1
    expert: Count = 1
    # With auto, a check on the devices takes the fastest that is right.
    matmul: Literal["auto", Matmul] = "auto"
    attention: Literal["auto", Attention] = "auto"
    dispatch: Literal["auto", Dispatch] = "auto"


@dataclass(frozen=True)
class Sections:
    """Settings in sections, each a dataclass of its own."""

    @classmethod
    def sections(cls) -> dict[str, Any]:
        return {name: kind for name, kind in get_type_hints(cls).items() if is_dataclass(kind)}

    @classmethod
    def kinds(cls) -> dict[str, Any]:
        return {
            f"{section}.{name}": kind
            for section, settings_class in cls.sections().items()
            for name, kind in get_type_hints(settings_class, include_extras=True).items()
        }

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return {key: attrgetter(key)(self) for key in self.kinds()}

    @classmethod
    def from_flat(cls, settings: Mapping[str, Any]) -> Self:
        sections = cls.sections()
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
    parts: dict[str, Any] = field(default_factory=dict, hash=False)  # the keys that registered parts declare

    def __post_init__(self) -> None:
        if (longest := self.longest_window) > self.model.max_window:
            raise UserError(f"curriculum.windows reach {longest}, past model.max_window={self.model.max_window}")
        sizes = Counter(self.model.cluster_of_expert).values()
        if sum(size - int(self.train.expert_dropout * size) for size in sizes) < self.model.active_experts:
            raise UserError(f"train.expert_dropout leaves fewer experts than model.top_k={self.model.top_k}")
        if self.train.scan_layers and (self.model.layers % len(self.model.mixers) or not self.model.layers):
            raise UserError(
                f"train.scan_layers needs whole repeats of model.mixers in model.layers={self.model.layers}"
            )

    @classmethod
    def stored(cls, settings: Mapping[str, Any]) -> Self:
        """Leaves the parts' keys unchecked, so that a run can be described without its plug-ins."""
        own = cls.kinds()
        config = super().from_flat({key: value for key, value in settings.items() if key in own})
        return replace(config, parts={key: value for key, value in settings.items() if key not in own})

    @classmethod
    def from_flat(cls, settings: Mapping[str, Any]) -> Self:
        """Checks every key, and fills in the defaults of the parts that the settings name."""
        config, own = cls.stored(settings), cls.kinds()
        parts = [*map(HEADS.__getitem__, HEADS.built_in), *config._model_parts(), OPTIMIZERS[config.train.optimizer]]
        declared = _keys_of([*parts, *map(LOSSES.__getitem__, config.loss.extra)])
        if taken := declared.keys() & own.keys():
            raise UserError(f"a plug-in declares {min(taken)}, which is already a key: choose another")
        defaults = {key: field.default for key, (field, _) in declared.items()}
        kinds = own | {key: kind for key, (_, kind) in declared.items()}
        return replace(config, parts=checked_settings(defaults | config.parts, kinds))

    @classmethod
    def of_model(cls, settings: Mapping[str, Any]) -> Self:
        """With the `model.*` keys alone, which are all that inference needs."""
        model = {key: value for key, value in settings.items() if key.startswith("model.")}
        return cls.stored(model | {"train.row_length": 1})  # rows that fit any model's window

    def flat(self) -> dict[str, Any]:
        order = {section: place for place, section in enumerate(self.sections())}
        settings = super().flat() | self.parts
        return {
            key: settings[key] for key in sorted(settings, key=lambda k: order.get(k.partition(".")[0], len(order)))
        }

    def read[Settings](self, settings_class: type[Settings]) -> Settings:
        """A part's `Settings`, filled from its keys."""
        declared = declared_keys(settings_class)
        given = {key: value for key, value in self.parts.items() if key in declared}
        values = checked_settings(given, {key: kind for key, (_, kind) in declared.items()})
        return settings_class(**{declared[key][0].name: value for key, value in values.items()})

    def model_keys(self) -> dict[str, Any]:
        """The `model.*` settings that take effect: not those of a head that is turned off."""
        used = self.kinds().keys() | _keys_of(self._model_parts()).keys()
        return {key: value for key, value in self.flat().items() if key.startswith("model.") and key in used}

    def _model_parts(self) -> list[Any]:
        heads, mixers = self.model.output_heads.values(), self.model.mixers
        return [*map(HEADS.__getitem__, heads), *map(MIXERS.__getitem__, mixers), ROUTERS[self.model.router]]

    @property
    def longest_window(self) -> int:
        return min(max(map(max, self.curriculum.windows)), self.train.row_length)

    @property
    def negatives(self) -> int:
        """In each of a batch's pools. Where nothing could use any, one keeps the arrays from being empty."""
        return self.loss.negatives if self.model.rank_head or self.model.extra_heads or self.loss.extra else 1


def _keys_of(parts: Iterable[Any]) -> dict[str, Any]:
    return {k: v for part in parts if hasattr(part, "Settings") for k, v in declared_keys(part.Settings).items()}


def presets() -> list[str]:
    names = (entry.name for entry in resources.files("configs").iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def load_config(given: str | Path | Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """From a preset, a YAML file or a dictionary."""
    document = given if isinstance(given, Mapping) else _read_yaml(given)
    return Config.from_flat(_flatten(document) | _flatten(parse_overrides(overrides, example="train.steps=100")))


def _read_yaml(preset_or_file: str | Path) -> dict[Any, Any]:
    if preset_or_file in presets():
        content = resources.files("configs").joinpath(f"{preset_or_file}.yaml").read_bytes()
    elif Path(preset_or_file).is_file():
        content = Path(preset_or_file).read_bytes()
    else:
        raise UserError(f"'{preset_or_file}' is neither a YAML file nor a preset ({', '.join(presets())})")
    document = parse_yaml(content, str(preset_or_file))
    if not isinstance(document, dict):
        raise UserError(f"{preset_or_file} holds no settings: it needs sections such as 'model:' and 'train:'")
    return document


def _flatten(document: Mapping[Any, Any]) -> dict[str, Any]:
    """Takes both `{"train": {"steps": 5}}` and `{"train.steps": 5}`. A section may be empty."""
    settings: dict[str, Any] = {}
    for key, content in document.items():
        if "." not in str(key) and isinstance(content, dict | None):
            settings |= {f"{key}.{name}": value for name, value in (content or {}).items()}
        else:
            settings[str(key)] = content
    return settings
