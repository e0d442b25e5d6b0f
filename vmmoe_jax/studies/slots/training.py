"""The task that `vmmoe train-slots` sets: rebuilding a text from its slots."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from data_prep.files import sole_writer
from data_prep.token_states import PADDING, TokenStates
from vmmoe_jax.metrics import Metrics, averages, cosine, unit
from vmmoe_jax.model.definition import Weights
from vmmoe_jax.studies.slots.config import SlotConfig
from vmmoe_jax.studies.slots.model import END, UNSEEN, Autoencoder, Sizes, Words, autoencoder_def
from vmmoe_jax.training.batches import Loader
from vmmoe_jax.training.checkpoints import read_weights
from vmmoe_jax.training.cluster import stop_requests
from vmmoe_jax.training.loop import Trainer
from vmmoe_jax.training.run import Study
from vmmoe_jax.training.sharding import batch_array, one_device_mesh
from vmmoe_jax.training.step import Task

_MEASURED_TEXTS = 1_024  # enough for each coordinate's mean and spread


class TokenBatch(NamedTuple):
    states: Float[Array, "rows length state_width"]
    real: Bool[Array, "rows length"]
    words: Words  # `END` wherever a position is not real

    @property
    def longest_window(self) -> int:
        return self.real.shape[1]

    @property
    def loss_mask(self) -> Bool[Array, "rows length"]:
        """A text's tokens and the end that follows them, less any that the vocabulary lacks."""
        return (jnp.arange(self.real.shape[1]) <= self.real.sum(1, keepdims=True)) & (self.words != UNSEEN)


class Vocabulary:
    """`END`, then the tokens of the training texts, commonest first."""

    def __init__(self, texts: TokenStates, *, of: int) -> None:
        counts = np.bincount(texts.all_tokens())
        self.tokens = np.insert(np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)], END, PADDING)
        self._words = np.full(of + 1, UNSEEN, np.int32)  # the extra one is where `PADDING` points
        self._words[self.tokens] = np.arange(len(self.tokens))

    def batch(self, texts: TokenStates, numbers: Int[np.ndarray, " rows"]) -> TokenBatch:
        tokens, states = texts.read(numbers)
        return TokenBatch._make([states, tokens != PADDING, self._words[tokens]])


class Epochs(Loader):
    def __init__(self, texts: TokenStates, vocabulary: Vocabulary, *, rows: int, seed: int) -> None:
        self.texts, self.vocabulary, self.rows, self.steps_per_epoch = texts, vocabulary, rows, len(texts) / rows
        self._order = functools.lru_cache(2)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(texts)))

    def at(self, step: int) -> TokenBatch:
        places = (divmod(step * self.rows + row, len(self.texts)) for row in range(self.rows))
        return self.vocabulary.batch(self.texts, np.array([self._order(epoch)[place] for epoch, place in places]))


def train_autoencoder(
    config: SlotConfig, study: Study, training: Epochs, validation: Epochs, embeddings: Float[np.ndarray, "n width"]
) -> tuple[Sizes, Weights]:
    """Gives the weights that validated best."""
    texts, vocabulary = training.texts, training.vocabulary
    sizes = Sizes(texts.width, embeddings.shape[1], len(vocabulary.tokens))
    array, shape = functools.partial(batch_array, one_device_mesh()), (training.rows, config.model.max_tokens)
    shapes = TokenBatch(array(np.float16, *shape, texts.width), array(bool, *shape), array(np.int32, *shape))
    task = Task(config, autoencoder_def(config.model, sizes), functools.partial(reconstruction_loss, config), shapes)

    def start() -> tuple[Weights, int]:
        sample = vocabulary.batch(texts, np.arange(min(len(texts), _MEASURED_TEXTS)))
        states = sample.states[sample.real].astype(np.float32)
        centred = embeddings[vocabulary.tokens] - embeddings.mean(0)
        centred[END] = np.random.default_rng(0).normal(size=centred.shape[1])  # not every tokenizer has an end
        frozen: dict[str, Any] = {"tokens": vocabulary.tokens.astype(np.int32), "embeddings": unit(centred)}
        return frozen | {"centre": states.mean(0), "spread": states.std(0) + 1e-6}, 0

    shown = "loss", "cosine", "accuracy"
    with stop_requests() as stop, sole_writer(study.folder):
        Trainer(study, task, training, validation, start, lambda mean: -mean["loss"], "tokens", shown).train(stop)
        return sizes, read_weights(study.checkpoint(), task.state_shapes.weights)


def reconstruction_loss(
    config: SlotConfig, model: Autoencoder, batch: TokenBatch, rngs: nnx.Rngs | None
) -> tuple[Array, Metrics]:
    """Training uses a sampled softmax. Validation is teacher-forced, over the whole vocabulary."""
    weights, words = config.loss, batch.words
    context = targets = model.embed(words)
    if rngs is not None:
        context *= rngs.uniform((*words.shape, 1)) >= config.train.context_dropout
        context *= rngs.uniform((len(words), 1, 1)) >= weights.parallel_share
    hidden = model.read(model.encode(batch.states, batch.real), context)
    predicted = model.to_embedding(hidden)
    negatives, stands_for = _negatives(len(model.tokens), weights.negatives, rngs)
    logits = (hidden.reshape(words.size, -1) @ model.head(negatives)).reshape(*words.shape, -1)
    true = (predicted * targets).sum(-1)
    others = jax.nn.logsumexp(jnp.where(negatives == words[..., None], -1e30, logits + jnp.log(stands_for)), -1)
    average = logits @ stands_for / stands_for.sum()
    cross_entropy = jnp.logaddexp(true, others) - true + weights.label_smoothing * (true - average)
    closeness = cosine(predicted, targets)
    loss = weights.cross_entropy * cross_entropy + weights.cosine * (1 - closeness)
    metrics = averages(batch.loss_mask, loss=loss, cross_entropy=cross_entropy, cosine=closeness)
    if rngs is None:
        metrics |= averages(batch.real, accuracy=logits.argmax(-1) == words)
    return metrics["loss"].compute(), metrics


def _negatives(vocabulary: int, most: int, rngs: nnx.Rngs | None) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """The words in a softmax, and how many each stands for: the commonest, and an even sample of the rest."""
    if rngs is None or vocabulary <= most:
        return jnp.arange(vocabulary), jnp.ones(vocabulary)
    common, drawn = most // 2, most - most // 2
    stride = (vocabulary - common) / drawn
    rare = (common + (jnp.arange(drawn) + rngs.uniform((drawn,))) * stride).astype(jnp.int32).clip(max=vocabulary - 1)
    return jnp.concatenate([jnp.arange(common), rare]), jnp.concatenate([jnp.ones(common), jnp.full(drawn, stride)])
