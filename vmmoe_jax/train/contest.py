"""Ranking in training: each target against the rest of its window, and against the batch's negatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from vmmoe_jax import metrics
from vmmoe_jax.kernels.attention import same_window
from vmmoe_jax.kernels.top_k import best_of_groups, pick, top_k
from vmmoe_jax.model.heads import Candidates
from vmmoe_jax.model.layers import Vectors
from vmmoe_jax.model.network import Outputs
from vmmoe_jax.model.reranker import Reranker, Shortlist
from vmmoe_jax.train.batches import Batch

PerCell = Float[Array, "rows length"]

_SHORTLIST = 12  # of the window's rivals, and as many of the negatives
_OUTNUMBERED = 2.0  # the logarithm of how many strangers in a real bank each negative stands for


class Field(NamedTuple):
    """Some candidates' scores, and which of the candidates count against each cell's target."""

    scores: Float[Array, "rows length candidates"]
    rivals: Bool[Array, "rows length candidates"]


class Standing(NamedTuple):
    true: PerCell
    fields: list[Field]

    def cross_entropy(self) -> PerCell:
        sums = [jax.nn.logsumexp(jnp.where(rivals, scores, -1e30), axis=-1) for scores, rivals in self.fields]
        return jax.nn.logsumexp(jnp.stack([self.true, *sums]), axis=0) - self.true

    def rank(self) -> Int[Array, "rows length"]:
        return 1 + jnp.stack([metrics.rank(self.true, *field) - 1 for field in self.fields]).sum(0)


class Final(NamedTuple):
    """The target among its closest rivals, before and after reranking."""

    before: Standing
    after: Standing

    @property
    def reached(self) -> Bool[Array, "rows length"]:
        """Whether retrieval would have found the target. If not, its low score alone would give it away."""
        return jnp.maximum(*(metrics.rank(self.before.true, *field) for field in self.before.fields)) <= _SHORTLIST

    def cross_entropy(self) -> PerCell:
        near, far = self.after.fields
        return self.after._replace(fields=[near, far._replace(scores=far.scores + _OUTNUMBERED)]).cross_entropy()


class Contest:
    def __init__(self, batch: Batch, targets: Candidates, negatives: Candidates, *, validating: bool) -> None:
        negatives, hashes = jax.tree.map(
            lambda pools: pools[batch.targets.pool], (negatives, batch.negatives.text_hash)
        )
        self.candidates, window = (targets, negatives), same_window(batch.rows.sequence_id)
        own = batch.targets.text_hash[..., None]
        # As in evaluation, concepts that the window has already read are no rivals.
        near, far = jnp.triu(window) & (own != batch.targets.text_hash[:, None]), own != hashes[:, None]
        if validating:  # the split is small, so its negatives often include the window's earlier targets
            far = jnp.tril(window).astype(jnp.float32) @ (~far).astype(jnp.float32) == 0
        self.rivals = near, far
        # Only a target is ever a repeat here, which a reranker would learn to spot.
        self.is_new = ~(jnp.tril(window, -1) & (own == batch.targets.text_hash[:, None])).any(-1)

    def standing(self, queries: Vectors) -> Standing:
        near, far = (candidates.score(queries) for candidates in self.candidates)
        true = jnp.where(jnp.eye(near.shape[-1], dtype=bool), near, 0).sum(-1)
        return Standing(true, [Field(near, self.rivals[0]), Field(far, self.rivals[1])])

    def final(self, first: Standing, rank: Standing, outputs: Outputs, reranker: Reranker) -> Final:
        """`first` is the standing by both heads' votes, and `rank` by the rank head's."""

        def rerank(part: int, chosen: Int[Array, "rows length k"]) -> tuple[Array, Array]:
            scores, rank_scores = (jnp.take_along_axis(s.fields[part].scores, chosen, -1) for s in (first, rank))
            direction, prior = self.candidates[part]
            shortlist = Shortlist(
                scores, rank_scores, pick(prior, chosen), pick(direction @ outputs.context.mT, chosen)
            )
            assert outputs.query.lens
            return scores, jax.lax.stop_gradient(scores) + reranker(outputs.query.lens, shortlist)

        near, far = (jnp.where(rivals, scores, -jnp.inf) for scores, rivals in first.fields)
        own = jnp.broadcast_to(jnp.arange(near.shape[-1])[:, None], (*near.shape[:2], 1))
        near_list, far_list = jnp.concatenate([own, top_k(near, _SHORTLIST)], -1), best_of_groups(far, _SHORTLIST)
        near_filled = jnp.arange(_SHORTLIST) < self.rivals[0].sum(-1, keepdims=True)
        far_filled = jnp.take_along_axis(self.rivals[1], far_list, -1)
        before, after = (
            Standing(ours[..., 0], [Field(ours[..., 1:], near_filled), Field(theirs, far_filled)])
            for ours, theirs in zip(rerank(0, near_list), rerank(1, far_list), strict=True)
        )
        return Final(before, after)
