"""The rank head, behind `score`: retrieval by an inner product, trained with InfoNCE, and a reranker for its top few.

The reranker sees how like each concept of the context a candidate is, and never what the candidate says. So it has no
topic to memorise, and what it learns on one domain carries over to the next.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from vmmoe_jax import metrics
from vmmoe_jax.config import Config
from vmmoe_jax.heads import Loss, PerPosition, Targets
from vmmoe_jax.heads.mean import Candidates, CopyPath, MeanSettings
from vmmoe_jax.kernels import MOSAIC_TILE, Placement
from vmmoe_jax.metrics import unit, weighted_sum
from vmmoe_jax.model.layers import AttentionMask, Vectors, linear, top_k
from vmmoe_jax.model.network import Outputs
from vmmoe_jax.settings import Count, Few, Positive, Share, Size, Weight, setting

# The reranker's features. docs/architecture.md lists them.
_LAGS = (0, 1, 2)
_DECAYS = (0.5, 0.8, 0.97)
_FEATURES = len(_LAGS) + len(_DECAYS) + 8
_RIDGE = 0.5  # against cosines, whose diagonal is one
_INDUCTION_SCALE, _INDUCTION_SINK = 10.0, 20.0  # how sharply a likeness counts as a match, and the weight of none
_LONGEST_LEAD = 60.0  # of a negative over the positive. A longer one counts as this, and still gets its gradient


@dataclass(frozen=True)
class RankSettings:
    scale: Positive = setting("model.rank_scale", 16.0)  # a query's length at the start: its inverse temperature
    prior_width: Size = setting("model.prior_width", 64)
    reranker: bool = setting("model.reranker", True)
    reranker_width: Size = setting("model.reranker_width", 32)
    shortlist: Count = setting("model.shortlist", 128)  # the candidates that evaluation reranks
    weight: Weight = setting("loss.rank", 3.0)
    focus: Share = setting("loss.focus", 0.35)  # the generalised cross-entropy's q
    rerank_weight: Weight = setting("loss.rerank", 1.0)
    rerank_stride: Few = setting("loss.rerank_stride", 1)  # the reranker trains on one row in this many
    hard_negatives: Count = setting("loss.hard_negatives", 12)  # from the window, and as many from the pool
    # The logarithm of how many concepts of a real bank each of the pool's stands for, in the reranker's loss.
    pool_offset: Weight = setting("loss.pool_offset", 2.0)


class RerankerQuery(NamedTuple):
    mixes: Float[Array, "... mixes keys"]  # of a candidate's cosines to the context
    visible: Bool[Array, "... keys"]
    modulation: Float[Array, "... n"]  # from the backbone: a bias for the hidden layer, and a slope for each feature


class Query(NamedTuple):
    """What scoring needs to know of a position, beside its window's vectors."""

    own: Vectors
    summed: Vectors  # with the mean head's. They train apart and err differently, so together they beat either
    reranker: RerankerQuery | None


class Shortlist(NamedTuple):
    summed: Float[Array, "... k"]  # the first stage's logits
    own: Float[Array, "... k"]  # the rank head's part of them
    prior: Float[Array, "... k"]
    cosines: Float[Array, "... k keys"]  # to the context


class Logits(NamedTuple):
    """Each position's target, against two sets of negatives: the window's later targets, and the row's pool."""

    positive: PerPosition
    negatives: tuple[Float[Array, "rows length _"], ...]
    masks: tuple[Bool[Array, "rows length _"], ...]  # the negatives that count

    def info_nce(self) -> PerPosition:
        """Relative to the positive, which spares the pass that would find the largest logit."""
        shift = jax.lax.stop_gradient(self.positive)

        def odds(logits: Array, mask: Array) -> Array:
            lead = logits - shift[..., None]
            return jnp.where(mask, jnp.exp(lead - jax.lax.stop_gradient(jax.nn.relu(lead - _LONGEST_LEAD))), 0).sum(-1)

        return jnp.log(jnp.exp(self.positive - shift) + sum(map(odds, *self[1:]))) - (self.positive - shift)

    def ranks(self) -> Int[Array, "sets rows length"]:
        """The target's, in each set."""
        return jnp.stack([metrics.rank(self.positive, x, mask) for x, mask in zip(*self[1:], strict=True)])


class Negatives(NamedTuple):
    """Each row's, apart from the pools that rows share. The window's hold the position's own target too."""

    window: Candidates
    pool: Int[Array, " rows"]
    masks: tuple[Bool[Array, "rows length _"], ...]

    def products(self, x: Vectors, pools: Candidates, placement: Placement) -> tuple[Array, Array]:
        """They are many, and so stay in the type of `x`."""
        return _inner_products(x, self.window.direction), pool_scores(x, pools.direction, self.pool, placement)

    def priors(self, pools: Candidates) -> tuple[Array, Array]:
        return self.window.prior, (jax.nn.one_hot(self.pool, len(pools.prior))[..., None] * pools.prior).sum(1)

    def logits(self, queries: Vectors, pools: Candidates, placement: Placement) -> Logits:
        products = self.products(queries, pools, placement)
        near, far = (product + prior[:, None] for product, prior in zip(products, self.priors(pools), strict=True))
        return Logits(jnp.where(jnp.eye(near.shape[-1], dtype=bool), near, 0).sum(-1), (near, far), self.masks)


class RankHead(nnx.Module):
    """A candidate's logit is its cosine to a query, times the query's length, plus a prior of its own."""

    Settings = RankSettings

    def __init__(self, config: Config, vector_width: int, *, rngs: nnx.Rngs) -> None:
        self.settings, self.mean_settings = settings, shared = config.read(RankSettings), config.read(MeanSettings)
        width, self.reads_context = config.model.width, bool(shared.copy_heads or settings.reranker)
        self.out = linear(width, vector_width, gain=0 if shared.copy_heads else 1, rngs=rngs)
        self.copy = CopyPath(width, shared, rngs=rngs) if shared.copy_heads else None
        self.sharpness = linear(width, 1, gain=0, rngs=rngs)
        self.prior_hidden = linear(vector_width, settings.prior_width, rngs=rngs)
        self.prior_out = linear(settings.prior_width, 1, gain=0, rngs=rngs)
        self.reranker = Reranker(width, settings.reranker_width, rngs=rngs) if settings.reranker else None

    def __call__(self, outputs: Outputs) -> Query:
        hidden, gain = outputs.hidden, self.mean_settings.gain
        direction = gain * self.out(hidden)
        if self.copy:
            direction += self.copy(outputs).mean(1) @ outputs.context.vectors
        length = self.settings.scale * jnp.exp(gain * self.sharpness(hidden))
        own = (unit(direction.astype(jnp.float32)) * length).astype(hidden.dtype)
        summed = own + self.mean_settings.vote * unit(outputs.heads["mean"])
        return Query(own, summed, self.reranker.query(outputs) if self.reranker else None)

    def candidates(self, vectors: Float[Array, "... vector_width"]) -> Candidates:
        prior = self.prior_out(jax.nn.gelu(self.prior_hidden(vectors)))[..., 0]
        return Candidates(unit(vectors), prior.astype(jnp.float32))

    def score(
        self, query: Query, context: Float[Array, "rows keys vector_width"], candidates: Candidates, real: Array
    ) -> Float[Array, "rows n c"]:
        """Reranks every candidate, so that none depends on another. They are each row's own, or the same for all."""
        first = candidates.logits(query.summed)
        if not (self.reranker and query.reranker):
            return first
        own, prior = candidates.logits(query.own), jnp.broadcast_to(candidates.prior[..., None, :], first.shape)
        keys = unit(context).astype(candidates.direction.dtype)
        cosines = jnp.einsum("...cd,...kd->...ck", candidates.direction, keys, preferred_element_type=jnp.float32)
        return first + self.reranker(query.reranker, Shortlist(first, own, prior, cosines[:, None]))

    def loss(self, query: Query, outputs: Outputs, targets: Targets) -> Loss:
        batch, window, settings = targets.batch, outputs.mask.same_window, self.settings

        # As in evaluation, neither a repeat of the target nor a concept that the window has read is a negative.
        repeats = batch.target_hash[..., None] == batch.target_hash[:, None]
        in_pool = batch.target_hash[..., None] == batch.negative_hash[batch.pool][:, None]
        if not targets.training:  # the split is small, so its pools often hold the window's earlier targets
            in_pool = jnp.tril(window).astype(jnp.float32) @ in_pool.astype(jnp.float32) > 0

        negatives = Negatives(self.candidates(targets.vectors), batch.pool, (jnp.triu(window) & ~repeats, ~in_pool))
        pools = self.candidates(targets.negatives)

        own = negatives.logits(query.own, pools, targets.placement)
        cross_entropy = own.info_nce()
        # Generalised cross-entropy, (1 - p^q) / q. A target that nothing could have foreseen pulls less, so the head
        # puts likely ones first and does not hedge.
        rank_loss = -jnp.expm1(-settings.focus * cross_entropy) / settings.focus if settings.focus else cross_entropy
        terms, logged = [(settings.weight, rank_loss)], {"rank_loss": rank_loss, "cross_entropy": cross_entropy}

        # The rest trains the reranker alone, or is measured in validation.
        rows = targets.some_rows(settings.rerank_stride)
        query, outputs, negatives, repeats = rows.take((query, outputs, negatives, repeats))
        summed = negatives.logits(query.summed, pools, targets.placement)
        own = own if rows.stride == 1 else negatives.logits(query.own, pools, targets.placement)
        rank = summed.ranks().sum(0) - 1
        if self.reranker:
            before, after = self._rerank_hardest(outputs, negatives, pools, summed, own, targets.placement)
            # A target that retrieval missed would stand out by its low logit, and one already read by being a repeat.
            retrieved = before.ranks().max(0) <= settings.hard_negatives
            is_new = ~(jnp.tril(outputs.mask.same_window, -1) & repeats).any(-1)
            offset = after._replace(negatives=(after.negatives[0], after.negatives[1] + settings.pool_offset))
            logged["rerank_loss"] = rows.spread(jnp.where(retrieved & is_new, offset.info_nce(), 0))
            terms.append((settings.rerank_weight, logged["rerank_loss"]))
            rank += retrieved * (after.ranks() - before.ranks()).sum(0)
        return weighted_sum(*terms), logged | ({} if targets.training else {"mrr": 1 / rank})

    def _rerank_hardest(
        self,
        outputs: Outputs,
        negatives: Negatives,
        pools: Candidates,
        summed: Logits,
        own: Logits,
        placement: Placement,
    ) -> tuple[Logits, Logits]:
        """The target against its hardest negatives of each set, before and after reranking."""
        assert self.reranker
        reranker, count, query = self.reranker, self.settings.hard_negatives, self.reranker.query(outputs)
        cosines, priors = negatives.products(unit(outputs.context.vectors), pools, placement), negatives.priors(pools)

        def rerank(part: int, chosen: Int[Array, "rows length k"]) -> tuple[Array, Array]:
            first, own_part = (jnp.take_along_axis(each.negatives[part], chosen, -1) for each in (summed, own))
            to_context = _pick(cosines[part].mT, chosen)
            shortlist = Shortlist(first, own_part, _pick(priors[part], chosen), to_context)
            return first, jax.lax.stop_gradient(first) + reranker(query, shortlist)

        near, far = (jnp.where(mask, x, -jnp.inf) for x, mask in zip(summed.negatives, summed.masks, strict=True))
        target = jnp.broadcast_to(jnp.arange(near.shape[-1])[:, None], (*near.shape[:2], 1))
        near_list, far_list = jnp.concatenate([target, top_k(near, count)], -1), _approximate_top_k(far, count)
        near_mask = jnp.arange(count) < summed.masks[0].sum(-1, keepdims=True)
        masks = near_mask, jnp.take_along_axis(summed.masks[1], far_list, -1)
        before, after = (
            Logits(ours[..., 0], (ours[..., 1:], theirs), masks)
            for ours, theirs in zip(rerank(0, near_list), rerank(1, far_list), strict=True)
        )
        return before, after


class Reranker(nnx.Module):
    """It reads the backbone and the first stage, and sends neither a gradient."""

    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.modulation = linear(width, hidden + _FEATURES, gain=0, rngs=rngs)
        self.modulation_bias = nnx.Param(jnp.pad(rngs.params.uniform((hidden,), minval=-1), (0, _FEATURES)))
        self.features = linear(_FEATURES, hidden, rngs=rngs)
        self.out = linear(hidden, 1, gain=0, rngs=rngs)

    def query(self, outputs: Outputs) -> RerankerQuery:
        modulation = self.modulation_bias[...] + 0.1 * self.modulation(jax.lax.stop_gradient(outputs.hidden))
        with jax.default_matmul_precision("highest"):  # a repetitive window's cosines nearly cancel
            mixes = _mixes(unit(jax.lax.stop_gradient(outputs.context.vectors)), outputs.mask)
        return RerankerQuery(mixes, outputs.mask.visible, modulation)

    def __call__(self, query: RerankerQuery, shortlist: Shortlist) -> Float[Array, "... k"]:
        """What to add to the first stage's logits."""
        summed, own, prior, cosines = jax.lax.stop_gradient(shortlist)
        closest = jnp.where(query.visible[..., None, :], cosines, -1).max(-1, keepdims=True)
        mixed = jnp.concatenate([cosines @ query.mixes.mT, closest], axis=-1)
        # Scaled so that each varies by about one over a shortlist.
        logits = jnp.stack([summed / 5 - 2, (summed - own) / 3 - 1, prior], axis=-1)
        features = jnp.concatenate([6 * mixed - 1, logits], axis=-1)
        bias, slopes = jnp.split(query.modulation[..., None, :], [self.features.out_features], axis=-1)
        return 4 * (self.out(jax.nn.gelu(self.features(features) + bias))[..., 0] + (slopes * features).sum(-1))


def pool_scores(
    x: Float[Array, "rows length width"],
    pools: Float[Array, "pools negatives width"],
    pool: Int[Array, " rows"],
    placement: Placement,
) -> Float[Array, "rows length negatives"]:
    """Each row's inner products with its own pool. The pools are data, and get no gradient."""
    pools, rows, length = jax.lax.stop_gradient(pools), *x.shape[:2]
    if len(pools) == 1:
        return _inner_products(x.reshape(rows * length, -1), pools[0]).reshape(rows, length, -1)
    devices = placement.mesh.size if placement.mesh else 1
    if placement.matmul != "mosaic" or math.gcd(length, *pools.shape[1:]) % MOSAIC_TILE or rows % devices:
        return _inner_products(x, pools[pool])  # at the price of a copy of the pool for every row
    from vmmoe_jax.kernels.pallas_gpu import tiled_scores  # Pallas is slow to import

    def on_device(x: Array, pool: Array, pools: Array) -> Array:
        tiles, owner = x.reshape(-1, MOSAIC_TILE, x.shape[2]), jnp.repeat(pool, length // MOSAIC_TILE)
        return tiled_scores(tiles, pools, owner).reshape(len(x), length, -1)

    return placement.by_rows(on_device, x, pool, shared=(pools,))


def _inner_products(a: Float[Array, "... n width"], b: Float[Array, "... m width"]) -> Float[Array, "... n m"]:
    """`a @ b.mT`, which on a CPU would write the transpose out."""
    return jnp.einsum("...nd,...md->...nm", a, b)


def _mixes(context: Float[Array, "rows keys vector_width"], mask: AttentionMask) -> Array:
    """`[rows, length, mixes, keys]`: the weights over the context that turn a candidate's cosines into features."""
    gram = jnp.einsum("rkd,rld->rkl", context, context, preferred_element_type=jnp.float32) * mask.same_window
    earlier = mask.visible & ~mask.is_ending
    lags = [1.0 * (earlier & (mask.distance == lag)) for lag in _LAGS]
    averages = [jnp.where(mask.visible, decay**mask.distance, 0) for decay in _DECAYS]
    averages.append(_distinctive(averages[0], gram, mask.visible))
    averages = [mix * jax.lax.rsqrt(jax.nn.relu((mix @ gram * mix).sum(-1, keepdims=True)) + 1e-6) for mix in averages]
    # Induction: where the window has said much the same as now, what followed then is likely again.
    matches = jnp.where(earlier & (mask.distance > 0), jnp.exp(_INDUCTION_SCALE * lags[0] @ gram), 0)
    matches /= matches.sum(-1, keepdims=True) + _INDUCTION_SINK
    return jnp.stack([*lags, 1.0 * mask.is_first, *averages, matches, jnp.roll(matches, 1, axis=-1)], axis=2)


def _distinctive(recent: Float[Array, "rows length keys"], gram: Array, visible: Array) -> Array:
    """The direction that tells the `recent` concepts from the rest of the context, by ridge regression.

    The Cholesky factor of a window's start is the start of the window's factor, so one serves every position.
    """
    factor = jnp.linalg.cholesky(gram + _RIDGE * jnp.eye(gram.shape[-1]))
    halfway = solve_triangular(factor, recent.mT, lower=True) * visible.mT
    return solve_triangular(factor, halfway, lower=True, trans="T").mT * visible


def _approximate_top_k(values: Float[Array, "... n"], k: int) -> Int[Array, "... k"]:
    """In one pass: the largest of every `k`th value, from each of the first `k`."""
    padded = jnp.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, -values.shape[-1] % k)], constant_values=-jnp.inf)
    return (padded.reshape(*values.shape[:-1], -1, k).argmax(-2) * k + jnp.arange(k)).clip(max=values.shape[-1] - 1)


def _pick(table: Float[Array, "rows n ..."], chosen: Int[Array, "rows length k"]) -> Float[Array, "rows length k ..."]:
    """From each row's own table."""
    return jax.vmap(lambda entries, indices: entries[indices])(table, chosen)
