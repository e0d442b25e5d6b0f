"""The task that `vmmoe train-slots` sets: rebuilding a text from its slots."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from data_prep.token_states import PADDING, TokenStates
from vmmoe_jax.kernels.noise import Noise
from vmmoe_jax.metrics import cosine, unit
from vmmoe_jax.model.blueprint import Weights
from vmmoe_jax.model.slots import END, UNSEEN, Autoencoder, Sizes, Words, slot_structure
from vmmoe_jax.slot_config import SlotConfig
from vmmoe_jax.train.tally import Tally
from vmmoe_jax.train.task import Feed, Task

_MEASURED_TEXTS = 1_024  # enough for each coordinate's mean and spread


class Batch(NamedTuple):
    states: Float[Array, "rows length state_width"]
    real: Bool[Array, "rows length"]
    words: Words  # `END` wherever a cell is not real

    @property
    def taught(self) -> Bool[Array, "rows length"]:
        """A text's tokens and the end that follows them, less any that the vocabulary lacks."""
        return (jnp.arange(self.real.shape[1]) <= self.real.sum(1, keepdims=True)) & (self.words != UNSEEN)


class Vocabulary:
    """`END`, then the tokens of the training texts, commonest first."""

    def __init__(self, texts: TokenStates, *, of: int) -> None:
        counts = np.bincount(texts.all_tokens())
        self.tokens = np.insert(np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)], END, PADDING)
        self._words = np.full(of + 1, UNSEEN, np.int32)  # the extra one is where `PADDING` points
        self._words[self.tokens] = np.arange(len(self.tokens))

    def batch(self, texts: TokenStates, numbers: Int[np.ndarray, " rows"]) -> Batch:
        tokens, states = texts.read(numbers)
        return Batch._make([states, tokens != PADDING, self._words[tokens]])


class Epochs(Feed):
    def __init__(self, texts: TokenStates, vocabulary: Vocabulary, *, rows: int, seed: int) -> None:
        self.texts, self.vocabulary, self.rows, self.steps_per_epoch = texts, vocabulary, rows, len(texts) / rows
        self._order = functools.lru_cache(2)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(texts)))

    def at(self, step: int) -> Batch:
        places = (divmod(step * self.rows + row, len(self.texts)) for row in range(self.rows))
        return self.vocabulary.batch(self.texts, np.array([self._order(epoch)[place] for epoch, place in places]))


class Rebuilding(Task):
    training: Epochs
    unit, shown = "tokens", ("loss", "cosine", "accuracy")

    def __init__(
        self, config: SlotConfig, training: TokenStates, validation: TokenStates, embeddings: Float[np.ndarray, "n w"]
    ) -> None:
        self.config, self.train, self._embeddings = config, config.train, embeddings
        self.vocabulary = Vocabulary(training, of=len(embeddings))
        self.sizes = Sizes(training.width, embeddings.shape[1], len(self.vocabulary.tokens))
        self.blueprint = slot_structure(config.model, self.sizes)
        self.training = Epochs(training, self.vocabulary, rows=self.train.rows, seed=self.train.seed)
        self.validation = Epochs(validation, self.vocabulary, rows=self.train.rows, seed=0)

    def start(self) -> tuple[Weights, int]:
        texts, tokens = self.training.texts, self.vocabulary.tokens
        sample = self.vocabulary.batch(texts, np.arange(min(len(texts), _MEASURED_TEXTS)))
        states = sample.states[sample.real].astype(np.float32)
        embeddings = self._embeddings[tokens] - self._embeddings.mean(0)
        embeddings[END] = np.random.default_rng(0).normal(size=embeddings.shape[1])  # not every tokenizer has an end
        frozen: dict[str, Any] = {"tokens": tokens.astype(np.int32), "embeddings": unit(embeddings)}
        return frozen | {"centre": states.mean(0), "spread": states.std(0) + 1e-6}, 0

    def batch_shapes(self) -> Batch:
        cells = self.train.rows, self.config.model.max_tokens
        return Batch(
            self.array(np.float16, *cells, self.sizes.state_width),
            self.array(bool, *cells),
            self.array(np.int32, *cells),
        )

    def count(self, batch: Batch) -> Array:
        return batch.taught.sum()

    def score(self, validated: Mapping[str, float]) -> float:
        return -validated["loss"]

    def loss(self, network: Autoencoder, batch: Batch, noise: Noise | None) -> tuple[Array, Tally]:
        """Validation is teacher-forced, over the whole vocabulary."""
        weights, words = self.config.loss, batch.words
        context = targets = network.embed(words)
        if noise:
            context *= noise.uniform((*words.shape, 1)) >= self.train.context_dropout
            context *= noise.uniform((len(words), 1, 1)) >= weights.parallel_share
        hidden = network.read(network.encode(batch.states, batch.real), context)
        predicted = network.to_embedding(hidden)
        rivals, stands_for = _rivals(self.sizes.vocabulary, weights.negatives, noise)
        logits = (hidden.reshape(words.size, -1) @ network.head(rivals)).reshape(*words.shape, -1)
        true = (predicted * targets).sum(-1)
        others = jax.nn.logsumexp(jnp.where(rivals == words[..., None], -1e30, logits + jnp.log(stands_for)), -1)
        average = logits @ stands_for / stands_for.sum()
        cross_entropy = jnp.logaddexp(true, others) - true + weights.label_smoothing * (true - average)
        closeness = cosine(predicted, targets)
        loss = weights.cross_entropy * cross_entropy + weights.cosine * (1 - closeness)
        tally = Tally.of(batch.taught, loss=loss, cross_entropy=cross_entropy, cosine=closeness)
        if noise is None:
            tally |= Tally.of(batch.real, accuracy=logits.argmax(-1) == words)
        return tally.compute()["loss"], tally


def _rivals(vocabulary: int, most: int, noise: Noise | None) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """The words in a softmax, and how many each stands for: the commonest, and an even sample of the rest."""
    if noise is None or vocabulary <= most:
        return jnp.arange(vocabulary), jnp.ones(vocabulary)
    common, drawn = most // 2, most - most // 2
    stride = (vocabulary - common) / drawn
    rare = (common + (jnp.arange(drawn) + noise.uniform((drawn,))) * stride).astype(jnp.int32).clip(max=vocabulary - 1)
    return jnp.concatenate([jnp.arange(common), rare]), jnp.concatenate([jnp.ones(common), jnp.full(drawn, stride)])
