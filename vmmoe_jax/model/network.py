"""The whole model: input embeddings, pre-norm blocks, and the heads."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from data_prep.document import Role
from vmmoe_jax.config import ModelConfig
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.kernels.placement import Placement
from vmmoe_jax.kernels.top_k import pick
from vmmoe_jax.metrics import unit
from vmmoe_jax.model.heads import Candidates, MeanHead, RankHead
from vmmoe_jax.model.layers import Attention, Dropout, Hidden, Linear, RMSNorm, Vectors, random_param
from vmmoe_jax.model.mamba import Mamba
from vmmoe_jax.model.moe import MixtureOfExperts, Routing
from vmmoe_jax.model.reranker import Context, Lens, Reranker, Shortlist
from vmmoe_jax.model.rows import Rows
from vmmoe_jax.model.sampler import Condition, SampleHead
from vmmoe_jax.model.view import View

MIXERS = {"attention": Attention, "mamba": Mamba}
SHORTLIST = 128  # the candidates that the reranker looks at

_MEAN_VOTE = 18.0  # the length of the mean head's query, beside a rank query that starts at 16 and grows
_FARTHEST_ENDING = 16  # one farther off counts as this far
_ENDING_GAIN = 4.0  # few windows have an ending, so its embedding has to learn faster


class Query(NamedTuple):
    """What scoring needs to know of a position, beside its window's context."""

    votes: Vectors  # of both heads. They train apart and err differently, so together they beat either
    rank: Vectors | None  # the rank head's alone
    lens: Lens | None


class Outputs(NamedTuple):
    """Cell `t` is about the concept after cell `t`'s."""

    predictions: Vectors  # in the encoder's space, at its typical norm
    expected: Vectors  # the same before it was stretched to that norm
    guess: Vectors  # the same, as the mean head gave it: normalised
    hidden: Hidden
    query: Query
    context: Context
    routing: Routing

    @property
    def condition(self) -> Condition:
        return jax.lax.stop_gradient(Condition(self.hidden, self.guess))


class Normaliser(nnx.Module):
    """Centres vectors, and whitens or only scales them, by the training split. It travels with the weights."""

    def __init__(self, width: int, *, whiten: bool, dtype: str) -> None:
        self.dtype = dtype
        self.mean = nnx.Variable(jnp.zeros(width))
        self.forward = nnx.Variable(jnp.eye(width) if whiten else jnp.ones(()))
        self.inverse = nnx.Variable(jnp.eye(width) if whiten else jnp.ones(()))
        self.typical_norm = nnx.Variable(jnp.ones(()))

    def __call__(self, vectors: Array) -> Array:
        return jnp.dot((vectors - self.mean[...]).astype(self.dtype), self.forward[...].astype(self.dtype))

    def undo(self, normalised: Array) -> Array:
        return jnp.dot(normalised.astype(self.dtype), self.inverse[...].astype(self.dtype)) + self.mean[...]

    def restore(self, normalised: Array) -> Array:
        """As a concept: at the space's typical norm."""
        return unit(self.undo(normalised)) * self.typical_norm[...]


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, domains: int, mixer: str, *, noise: Noise) -> None:
        out_gain = (2 * config.layers) ** -0.5  # keeps the residual stream's size the same at any depth
        self.mixer_norm = RMSNorm(config.width)
        self.mixer = MIXERS[mixer](config, out_gain=out_gain, noise=noise)
        self.moe_norm = RMSNorm(config.width)
        self.moe = MixtureOfExperts(config, domains, out_gain=out_gain, noise=noise)

    def __call__(
        self, x: Hidden, rows: Rows, view: View, dropout: Dropout, placement: Placement
    ) -> tuple[Hidden, Routing]:
        x = placement.by_rows(x + self.mixer(self.mixer_norm(x), rows, view))
        update, routing = self.moe(self.moe_norm(x), rows, dropout, placement)
        return x + update, routing


class Network(nnx.Module):
    def __init__(
        self, config: ModelConfig, *, vector_width: int, domains: int, placement: Placement, noise: Noise
    ) -> None:
        width, copy_path = config.width, config.copy_path
        self.placement = placement
        self.normaliser = Normaliser(vector_width, whiten=config.whiten, dtype=placement.dtype)
        self.concept = Linear(vector_width, width, noise=noise)
        # Zero at first, so a position or a role that training never met adds no noise.
        self.position = random_param(noise, (config.max_window, width), std=0) if config.positions else None
        self.segment = random_param(noise, (len(Role), width), std=0) if config.segments else None
        self.remaining = random_param(noise, (_FARTHEST_ENDING, width), std=0) if config.endings else None
        mixers = itertools.islice(itertools.cycle(config.mixers), config.layers)
        self.blocks = nnx.List([Block(config, domains, mixer, noise=noise) for mixer in mixers])
        self.final_norm = RMSNorm(width)
        self.mean_head = MeanHead(width, vector_width, copy_path=copy_path, noise=noise)
        self.rank_head = RankHead(width, vector_width, copy_path=copy_path, noise=noise) if config.rank_head else None
        self.reranker = Reranker(width, noise=noise) if config.reranks else None
        self.sample_head = SampleHead(config, vector_width, noise=noise) if config.sample_head else None

    def __call__(self, rows: Rows, dropout: Dropout | None = None, view: View | None = None) -> Outputs:
        return self.read(self.normaliser(rows.vectors), rows, dropout or Dropout(), view or View(rows))

    def read(self, vectors: Vectors, rows: Rows, dropout: Dropout, view: View) -> Outputs:
        """With normalised `vectors` in place of the rows' own."""
        x = self.placement.by_rows(dropout(self.concept(vectors)) + self._place(rows).astype(vectors.dtype))
        routings = []
        for block in self.blocks:
            apply = functools.partial(block, rows=rows, view=view, dropout=dropout, placement=self.placement)
            x, routing = (jax.checkpoint(apply) if self.placement.remat else apply)(x)
            routings.append(routing)
        routing = jax.tree.map(lambda *layers: jnp.stack(layers, -2), *routings)
        hidden = dropout(self.final_norm(x))

        context = view.history(vectors) if self.mean_head.copy or self.reranker else vectors
        guess = self.mean_head(hidden, context, view)
        rank = self.rank_head.queries(hidden, context, view) if self.rank_head else None
        votes, directions = _MEAN_VOTE * unit(guess) + (0 if rank is None else rank), unit(context)
        query = Query(votes, rank, self.reranker.lens(hidden, directions, view) if self.reranker else None)
        return Outputs(
            self.normaliser.restore(guess), self.normaliser.undo(guess), guess, hidden, query, directions, routing
        )

    def candidates(self, normalised: Float[Array, "... vector_width"]) -> Candidates:
        if self.rank_head:
            return self.rank_head.candidates(normalised)
        return Candidates(unit(normalised), jnp.zeros(normalised.shape[:-1]))

    def score(
        self, query: Query, context: Context, candidates: Candidates, real: Bool[Array, "... c"]
    ) -> Float[Array, "rows n c"]:
        """Retrieves a shortlist for each query with one product, and reranks it. The rest keep their order below it.

        The candidates are either each row's own, or the same for all. Only the `real` ones are shortlisted.
        """
        first = candidates.score(query.votes)
        if not (self.reranker and query.lens):
            return first
        listed, chosen = jax.lax.top_k(jnp.where(real[..., None, :], first, -jnp.inf), min(SHORTLIST, real.shape[-1]))
        direction, prior = (pick(part, chosen) if real.ndim > 1 else part[chosen] for part in candidates)
        filled, rank = listed > -jnp.inf, jnp.einsum("rnkd,rnd->rnk", direction, query.rank) + prior
        likeness = jnp.einsum("rnkd,rld->rnkl", direction, context)
        correction = self.reranker(query.lens, Shortlist(jnp.where(filled, listed, 0), rank, prior, likeness))
        below = first + correction.min(-1, keepdims=True, where=filled, initial=jnp.inf)
        return jnp.put_along_axis(below, chosen, listed + correction, axis=-1, inplace=False)

    def _place(self, rows: Rows) -> Hidden:
        place = jnp.zeros(()) if self.position is None else self.position[rows.position]
        if self.segment is not None:
            place += jax.nn.one_hot(rows.role, len(Role)) @ self.segment[...]
        if self.remaining is not None:
            distance = jnp.minimum(rows.remaining, _FARTHEST_ENDING) - 1
            place += _ENDING_GAIN * jax.nn.one_hot(distance, _FARTHEST_ENDING) @ self.remaining[...]
        return place
