"""The mean head, behind `predict`: regression on the next vector. And the copy path, which the rank head shares."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from vmmoe_jax.config import Config
from vmmoe_jax.heads import Loss, Targets
from vmmoe_jax.metrics import cosine, unit, weighted_sum
from vmmoe_jax.model.layers import Vectors, attention_weights, linear, split_heads, together
from vmmoe_jax.model.network import Outputs
from vmmoe_jax.settings import Positive, Size, Weight, setting


@dataclass(frozen=True)
class MeanSettings:
    copy_path: bool = setting("model.copy_path", True)
    # How steeply each of the copy path's attention heads starts out forgetting, as a power of the distance.
    copy_recency: tuple[Positive, ...] = setting("model.copy_recency", (3.0, 1.5, 0.3))
    copy_width: Size = setting("model.copy_width", 16)
    # Scales the layers that would otherwise memorise before the rest has learned.
    gain: Positive = setting("model.head_gain", 0.2)
    # The length of this head's query in `score`, beside a rank query that starts at `model.rank_scale` and grows.
    vote: Weight = setting("model.mean_vote", 18.0)
    squared_weight: Weight = setting("loss.squared", 10.0)
    cosine_weight: Weight = setting("loss.cosine", 0.0)

    @property
    def copy_heads(self) -> int:
        return len(self.copy_recency) * self.copy_path


class CopyPath(nnx.Module):
    """Attention over the window's own vectors, at full width. Its heads start as moving averages.

    The next concept resembles the last few in ways that a narrow backbone cannot carry, and would only memorise.
    """

    def __init__(self, width: int, settings: MeanSettings, *, rngs: nnx.Rngs) -> None:
        self.heads, self.gain = settings.copy_heads, settings.gain
        self.query = linear(width, self.heads * settings.copy_width, gain=0, rngs=rngs)
        self.key = linear(width, self.heads * settings.copy_width, rngs=rngs)
        self.gate = linear(width, self.heads, gain=0, rngs=rngs)
        self.recency = nnx.Param(jnp.log(jnp.array(settings.copy_recency)))

    def __call__(self, outputs: Outputs) -> Float[Array, "rows heads length keys"]:
        """Each head's weights over the window."""
        hidden, mask = outputs.hidden, outputs.mask
        bias = -jnp.exp(self.recency[...])[:, None, None] * jnp.log1p(mask.distance)[:, None]
        query, key, gate = together(hidden, self.query, self.key, self.gate)
        if outputs.context.hidden is not hidden:  # it is a cache
            key = self.key(outputs.context.hidden)
        query, key, gate = (split_heads(x, self.heads) for x in (query, key, gate))
        return attention_weights(query, key, mask.visible, bias) * (1 + self.gain * gate)


class Candidates(NamedTuple):
    direction: Float[Array, "... candidates vector_width"]
    prior: Float[Array, "... candidates"]

    def logits(self, queries: Float[Array, "... n vector_width"]) -> Float[Array, "... n candidates"]:
        similarity = jnp.einsum("...nd,...cd->...nc", queries, self.direction, preferred_element_type=jnp.float32)
        return similarity + self.prior[..., None, :]


class MeanHead(nnx.Module):
    """Linear in the backbone and, through a gated matrix each, in the copy path's mixes."""

    Settings = MeanSettings

    def __init__(self, config: Config, vector_width: int, *, rngs: nnx.Rngs) -> None:
        self.settings = settings = config.read(MeanSettings)
        width, heads = config.model.width, settings.copy_heads
        self.reads_context = bool(heads)
        self.out = linear(width, vector_width, gain=0 if heads else 1, rngs=rngs)
        self.copy = CopyPath(width, settings, rngs=rngs) if heads else None
        self.map_gate = linear(width, heads, gain=0, rngs=rngs) if heads else None
        self.maps = nnx.List([linear(vector_width, vector_width, gain=0, rngs=rngs) for _ in range(heads)])

    def __call__(self, outputs: Outputs) -> Vectors:
        """The next vector, normalised."""
        mean, vectors = self.out(outputs.hidden), outputs.context.vectors
        if self.copy and self.map_gate:
            gates = 2 * jax.nn.sigmoid(self.map_gate(outputs.hidden))  # a map may suit one domain and not another
            weights = self.copy(outputs)
            # All heads in two products, since each vector that a head wrote for itself would cost a pass over memory.
            mixes = jnp.einsum("rqhk,rkd->rqhd", weights.swapaxes(1, 2) * gates[..., None], vectors)
            maps = jnp.concatenate([each.kernel[...].astype(mixes.dtype) for each in self.maps])
            mean += weights.sum(1) @ vectors + (mixes.reshape(-1, len(maps)) @ maps).reshape(mean.shape)
        return self.settings.gain * mean

    def loss(self, mean: Vectors, outputs: Outputs, targets: Targets) -> Loss:
        assert outputs.predictions is not None
        squared = jnp.square(mean - targets.vectors).mean(-1, dtype=jnp.float32)
        similarity = cosine(outputs.predictions, targets.batch.targets.astype(jnp.float32))
        loss = weighted_sum((self.settings.squared_weight, squared), (self.settings.cosine_weight, 1 - similarity))
        return loss, {"squared_loss": squared, "cosine_loss": 1 - similarity, "cosine": similarity}

    def candidates(self, vectors: Float[Array, "... vector_width"]) -> Candidates:
        return Candidates(unit(vectors), jnp.zeros(vectors.shape[:-1]))

    def score(self, mean: Vectors, context: Array, candidates: Candidates, real: Bool[Array, "... c"]) -> Array:
        """By cosine. This serves a model that has no rank head."""
        return candidates.logits(self.settings.vote * unit(mean))
