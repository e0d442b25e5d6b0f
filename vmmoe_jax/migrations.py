"""All that knows of an older stored format. Old runs and bundles are translated as they are read, and not rewritten."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from vmmoe_jax.settings import parse_overrides

FORMAT = 3  # of runs, their checkpoints and bundles

# Keys that came later than a format, with the values that make its models behave as they did.
_AFTER_FORMAT_1 = """
    model.router=softmax model.shared_expert=false model.mixers=[attention] model.state_width=32 model.positions=true
    model.segments=true model.reranker=false model.sample_head=false model.sample_width=384 model.endings=false
    loss.rerank=1.0 loss.sample=1.0 loss.end=1.0 loss.clustering=0.0 loss.cluster_gap=0.0 train.expert_dropout=0.0
    train.context_dropout=0.0 train.context_noise=0.0 train.own_predictions=0.0 train.ending_share=0.15
"""
_AFTER_FORMAT_2 = """
    model.router_temperature=0.3 model.whitening_shrinkage=0.3 model.mean_head=mean model.extra_heads=[]
    model.copy_recency=[3.0,1.5,0.3] model.copy_width=16 model.head_gain=0.2 model.mean_vote=18.0 model.rank_scale=16.0
    model.prior_width=64 model.reranker_width=32 model.shortlist=128 model.sample_blocks=2 model.flow_steps=12
    model.flow_end=0.6 loss.other_domains=0.1 loss.extra={} loss.focus=0.35 loss.hard_negatives=12 loss.pool_offset=2.0
    loss.condition_dropout=0.1 train.optimizer=adamw train.final_rate=0.05 train.beta1=0.9 train.beta2=0.95
    train.scan_layers=false
"""
_DURING_FORMAT_3 = "loss.rerank_stride=1 loss.sample_stride=1"
_LATER_KEYS = parse_overrides((_AFTER_FORMAT_1 + _AFTER_FORMAT_2 + _DURING_FORMAT_3).split(), example="")
# From a weight's name to the one that it had before format 3. Each applies to the result of the last.
_NAMES_BEFORE_3 = {
    r"^heads\.rank\.reranker\.modulation_bias$": "reranker.resting",
    r"^heads\.rank\.reranker\.modulation\.": "reranker.setting.",
    r"^heads\.rank\.reranker\.": "reranker.",
    r"^heads\.(mean|rank|sample)\.": r"\1_head.",
    r"^position\.embedding$": "position",
    r"\.moe\.domain_bias$": ".moe.router.domain_bias",
}

Read = Callable[[Any], Any]  # from a tree of shapes to the stored arrays


def run_record(record: dict[str, Any]) -> dict[str, Any]:
    """`predates` lists the keys that came after the run began, which a resumed run goes on without."""
    # An older run noted its own data set, and not those of its ancestors.
    record = {"trained_on": [*[None] * bool(record["init"]), record["snapshot"]["edition"]]} | record
    lacking = {key: value for key, value in _LATER_KEYS.items() if key not in record["config"]}
    return record | {"config": record["config"] | lacking, "predates": [*record.get("predates", ()), *lacking]}


def bundle_record(record: dict[str, Any], version: int) -> dict[str, Any]:
    record = {"trained_on": [None]} | record
    if version >= 3:
        return record
    model = {key.removeprefix("model."): value for key, value in _LATER_KEYS.items() if key.startswith("model.")}
    return record | {"model": model | record["model"]}


def checkpoint_format(facts: Mapping[str, Any]) -> int:
    """Checkpoints of formats 1 and 2 are alike, and state none."""
    return facts.get("format", 2)


def has_checksums(facts: Mapping[str, Any]) -> bool:
    """Either key says so, since damage may have hit the name of the other."""
    return bool(facts.keys() & {"checksums", "digest"})


def read_weights(read: Read, shapes: Mapping[str, Any], version: int) -> dict[str, Any]:
    stored = read(_under_stored_names(shapes, version))
    return {name: stored[_stored_name(name, version)] for name in shapes}


def read_rest(read: Read, shapes: Any, version: int) -> Any:
    """A `TrainState` but for its weights. Before format 3 the optimiser's state was Adam's alone."""
    if version >= 3:
        return read(shapes)
    moments = optax.tree.get(shapes.optimizer, "mu")
    adam = {"count": shapes.step} | dict.fromkeys(("mu", "nu"), _under_stored_names(moments, version))
    stored = read(shapes._asdict() | {"optimizer": adam})
    mu, nu = ({name: stored["optimizer"][m][_stored_name(name, version)] for name in moments} for m in ("mu", "nu"))
    count = stored["optimizer"]["count"]  # copied for each of its places, since a step donates its state
    optimizer = optax.tree.set(shapes.optimizer, mu=mu, nu=nu, count=count)
    optimizer = jax.tree.map(lambda leaf: jnp.copy(leaf) if leaf is count else leaf, optimizer)
    return shapes._replace(step=stored["step"], optimizer=optimizer, longest_window=stored["longest_window"])


def _under_stored_names(shapes: Mapping[str, Any], version: int) -> dict[str, Any]:
    return {_stored_name(name, version): like for name, like in shapes.items()}


def _stored_name(name: str, version: int) -> str:
    for pattern, replacement in _NAMES_BEFORE_3.items() if version < 3 else ():
        name = re.sub(pattern, replacement, name)
    return name
