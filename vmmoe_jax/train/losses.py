"""The training objective. Neither padding nor the way that windows were packed changes any term."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from vmmoe_jax import metrics
from vmmoe_jax.config import Config
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.model.layers import Dropout, Vectors
from vmmoe_jax.model.network import Network, Outputs
from vmmoe_jax.model.view import View
from vmmoe_jax.train.batches import Batch
from vmmoe_jax.train.contest import Contest, PerCell
from vmmoe_jax.train.exposure import exposed
from vmmoe_jax.train.routing_losses import routing_terms
from vmmoe_jax.train.tally import Tally

_FOCUS = 0.35


def objective(
    network: Network, batch: Batch, config: Config, noise: Noise | None = None
) -> tuple[Float[Array, ""], Tally]:
    """Without `noise` this is validation: nothing is dropped or spoiled, and the tally also has the MRR."""
    rows, train = batch.rows, config.train
    inputs, targets = network.normaliser(rows.vectors), network.normaliser(batch.targets.vectors)
    if noise:
        inputs = exposed(inputs, rows, network, train, noise)
    outputs = network.read(inputs, rows, Dropout(train.dropout, noise, train.expert_dropout), View(rows))
    cosine = metrics.cosine(outputs.predictions, batch.targets.vectors.astype(jnp.float32))
    squared = jnp.square(outputs.guess - targets).mean(-1, dtype=jnp.float32)
    tally = Tally.of(rows.predicting, squared_loss=squared, cosine_loss=1 - cosine, cosine=cosine)
    tally |= routing_terms(outputs.routing, rows, config)
    tally |= _ranking_terms(network, outputs, batch, targets, validating=noise is None)
    if head := network.sample_head:
        error = head.error(outputs.condition, targets, (noise or Noise()).each(batch.targets.text_hash))
        end = optax.sigmoid_binary_cross_entropy(head.end_logit(outputs.condition, targets), batch.targets.closes)
        tally |= Tally.of(rows.predicting, sample_loss=error, end_loss=end)
    averages = tally.compute()
    weights = {name: getattr(config.loss, name.removesuffix("_loss")) for name in averages if name.endswith("_loss")}
    loss = sum((weight * averages[name] for name, weight in weights.items() if weight), jnp.zeros(()))
    return loss, tally | Tally.of(rows.predicting.sum(), loss=loss)


def _ranking_terms(network: Network, outputs: Outputs, batch: Batch, targets: Vectors, *, validating: bool) -> Tally:
    if outputs.query.rank is None:
        return Tally({}, {})
    negatives = network.candidates(network.normaliser(batch.negatives.vectors))
    contest = Contest(batch, network.candidates(targets), negatives, validating=validating)
    alone, together = contest.standing(outputs.query.rank), contest.standing(outputs.query.votes)
    surprise, rank = alone.cross_entropy(), together.rank()
    terms = {"rank_loss": _focused(surprise), "cross_entropy": surprise}
    if network.reranker:
        final = contest.final(together, alone, outputs, network.reranker)
        terms["rerank_loss"] = jnp.where(final.reached & contest.is_new, final.cross_entropy(), 0)
        rank += final.reached * (final.after.rank() - final.before.rank())
    return Tally.of(batch.rows.predicting, **terms, **({"mrr": 1 / rank} if validating else {}))


def _focused(cross_entropy: PerCell) -> PerCell:
    """`(1 - p^q) / q`, which is cross-entropy as `q` nears 0.

    A target that nothing could have foreseen pulls less, so the head puts likely ones first and does not hedge.
    """
    return -jnp.expm1(-_FOCUS * cross_entropy) / _FOCUS
