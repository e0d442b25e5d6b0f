"""Thought slots: a text's token states pooled into a fixed matrix, and the text written again from that alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from vmmoe_jax.metrics import unit
from vmmoe_jax.model.definition import ModelDef
from vmmoe_jax.model.layers import Hidden, KVCache, SwiGLU, attention, linear, rms_norm, split_heads
from vmmoe_jax.studies.slots.config import SlotModel

Slots = Float[Array, "rows slots slot_width"]
Embeddings = Float[Array, "rows length embedding_width"]
Words = Int[Array, "rows length"]  # rows of the autoencoder's own vocabulary

END, UNSEEN = 0, -1  # the word that follows a text, and any token that training never met


class Sizes(NamedTuple):
    """What the encoder and the training texts decide."""

    state_width: int
    embedding_width: int
    vocabulary: int


class Attend(nnx.Module):
    def __init__(self, config: SlotModel, rngs: nnx.Rngs) -> None:
        width, self.heads = config.width, config.heads
        self.query_norm, self.key_norm = rms_norm(width, rngs=rngs), rms_norm(width, rngs=rngs)
        # The same weights, so like attends to like at first, and a slot begins by reading the token at its place.
        self.query = linear(width, width, rngs=rngs)
        self.key = nnx.clone(self.query)
        self.value, self.out = linear(width, width, rngs=rngs), linear(width, width, rngs=rngs)

    def keys_and_values(self, x: Hidden) -> KVCache:
        x = self.key_norm(x)
        return split_heads(self.key(x), self.heads), split_heads(self.value(x), self.heads)

    def __call__(self, x: Hidden, memory: KVCache, mask: Bool[Array, "#rows #length #keys"] | None = None) -> Hidden:
        query = split_heads(self.query(self.query_norm(x)), self.heads)
        mixed = attention(query, *memory, jnp.ones((1, 1, 1), bool) if mask is None else mask)
        return x + self.out(mixed.swapaxes(1, 2).reshape(x.shape))


class Gather(nnx.Module):
    """Attention from one set to another, then a feed-forward layer."""

    def __init__(self, config: SlotModel, rngs: nnx.Rngs) -> None:
        self.attend, self.norm = Attend(config, rngs), rms_norm(config.width, rngs=rngs)
        self.feed = SwiGLU(config.width, 2 * config.width, out_gain=0.5, rngs=rngs)

    def __call__(self, x: Hidden, other: Hidden, real: Bool[Array, "rows keys"] | None = None) -> Hidden:
        x = jnp.broadcast_to(x, (len(other), *x.shape[-2:]))
        x = self.attend(x, self.attend.keys_and_values(other), None if real is None else real[:, None])
        return x + self.feed(self.norm(x))


class InducedSetAttention(nnx.Module):
    """A few learned points read the set, and the set reads them: time is linear in its size."""

    def __init__(self, config: SlotModel, rngs: nnx.Rngs) -> None:
        self.points = nnx.Param(rngs.params.normal((config.inducing_points, config.width)))
        self.inward, self.outward = Gather(config, rngs), Gather(config, rngs)

    def __call__(self, x: Hidden, real: Bool[Array, "rows length"]) -> Hidden:
        return self.outward(x, self.inward(self.points[...], x, real))


class DecoderBlock(nnx.Module):
    def __init__(self, config: SlotModel, rngs: nnx.Rngs) -> None:
        self.earlier, self.slots = Attend(config, rngs), Gather(config, rngs)

    def __call__(self, x: Hidden, cache: KVCache, places: Int[Array, " length"], slots: Hidden) -> Hidden:
        causal = places[:, None] >= jnp.arange(cache[0].shape[2])
        return self.slots(self.earlier(x, cache, causal[None]), slots)


class Autoencoder(nnx.Module):
    def __init__(self, config: SlotModel, sizes: Sizes, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.width
        # Frozen, and taken from the encoder and the training texts.
        self.centre = nnx.Variable(jnp.zeros(sizes.state_width))
        self.spread = nnx.Variable(jnp.ones(sizes.state_width))
        self.tokens = nnx.Variable(jnp.zeros(sizes.vocabulary, jnp.int32))  # each word's id in the tokenizer
        self.embeddings = nnx.Variable(jnp.zeros((sizes.vocabulary, sizes.embedding_width)))  # of length one

        self.places = nnx.Param(
            rngs.params.normal((max(config.max_tokens, config.slots), width))
        )  # of tokens and slots
        self.from_state = linear(sizes.state_width, width, rngs=rngs)
        self.encoder = nnx.List([InducedSetAttention(config, rngs) for _ in range(config.layers)])
        self.pooling = Gather(config, rngs)
        self.to_slot = linear(width, config.slot_width, rngs=rngs)

        self.from_slot = linear(config.slot_width, width, rngs=rngs)
        self.from_embedding = linear(sizes.embedding_width, width, gain=0.5 * sizes.embedding_width**0.5, rngs=rngs)
        self.decoder = nnx.List([DecoderBlock(config, rngs) for _ in range(config.layers)])
        self.norm, self.to_embedding = rms_norm(width, rngs=rngs), linear(width, sizes.embedding_width, rngs=rngs)

    def encode(self, states: Float[Array, "rows length state_width"], real: Bool[Array, "rows length"]) -> Slots:
        x = self.from_state((states - self.centre[...]) / self.spread[...])
        return self.pool(x + self.places[: x.shape[1]] if self.config.positions else x, real)

    def pool(self, x: Hidden, real: Bool[Array, "rows length"]) -> Slots:
        """Reads `x` as a set. Each slot has length one."""
        for block in self.encoder:
            x = block(x, real)
        return unit(self.to_slot(self.pooling(self.places[: self.config.slots], x, real)))

    def embed(self, words: Words) -> Embeddings:
        return self.embeddings[...][words] * (words != UNSEEN)[..., None]

    def read(self, slots: Slots, context: Embeddings) -> Hidden:
        """Position `t` is about token `t`, and sees the `context` before `t` alone. A zero there hides its token."""
        x = jnp.pad(self.from_embedding(context[:, :-1]), ((0, 0), (1, 0), (0, 0))) + self.places[: context.shape[1]]
        opened = self._open(slots)
        for block in self.decoder:
            x = block(x, block.earlier.keys_and_values(x), jnp.arange(x.shape[1]), opened)
        return self.norm(x)

    def head(self, words: Int[Array, " n"] | slice = slice(None)) -> Float[Array, "width n"]:
        """Gives logits tied to the encoder's embeddings. Folding the two matrices first saves most of the work."""
        return self.to_embedding.kernel[...] @ self.embeddings[...][words].T

    def guess(self, hidden: Hidden) -> Words:
        return (hidden.reshape(-1, hidden.shape[-1]) @ self.head()).argmax(-1).reshape(hidden.shape[:2])

    def teacher_forced(self, slots: Slots, words: Words) -> Words:
        return self.guess(self.read(slots, self.embed(words)))

    def parallel(self, slots: Slots) -> Words:
        """Every token at once."""
        return self.teacher_forced(slots, jnp.full((len(slots), self.config.max_tokens), UNSEEN))

    def quantised(self, slots: Slots) -> Words:
        """Token by token, reading back the embedding of each that it chose."""
        return self._write(slots, lambda _, words: self.embed(words))

    def raw(self, slots: Slots) -> Words:
        """Token by token, reading back each predicted embedding as it is."""
        return self._write(slots, lambda hidden, _: unit(self.to_embedding(hidden)))

    def _write(self, slots: Slots, feedback: Callable[[Hidden, Words], Embeddings]) -> Words:
        opened, head, places = self._open(slots), self.head(), self.places[...]

        def write(carried: tuple[Hidden, list[KVCache]], place: Array) -> tuple[tuple[Hidden, list[KVCache]], Array]:
            x, caches = carried[0] + places[place], []
            for block, cache in zip(self.decoder, carried[1], strict=True):
                new = block.earlier.keys_and_values(x)
                caches.append(jax.tree.map(lambda old, one: old.at[:, :, place].set(one[:, :, 0]), cache, new))
                x = block(x, caches[-1], place[None], opened)
            hidden = self.norm(x)
            words = (hidden[:, 0] @ head).argmax(-1)
            return (self.from_embedding(feedback(hidden, words[:, None])), caches), words

        nothing = jnp.zeros((len(slots), self.config.max_tokens, self.config.width))
        empty = [(split_heads(nothing, self.config.heads),) * 2] * self.config.layers
        return jax.lax.scan(write, (nothing[:, :1], empty), jnp.arange(self.config.max_tokens))[1].T

    def _open(self, slots: Slots) -> Hidden:
        """Their scale is ignored, so a predicted vector needs no restoring."""
        return self.from_slot(unit(slots) * self.config.slot_width**0.5) + self.places[: self.config.slots]


def autoencoder_def(config: SlotModel, sizes: Sizes) -> ModelDef[Autoencoder]:
    return ModelDef(lambda rngs: Autoencoder(config, sizes, rngs))
