"""`train-decoder`: teaches a vec2text inversion model the space and the texts of a data set."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from tqdm import tqdm

from data_prep.dataset import Dataset
from data_prep.encoder import batches_by_length
from data_prep.errors import UserError
from data_prep.files import PARTIAL, require_vacant, sole_writer
from data_prep.splits import Split
from vmmoe_jax.decoders.learner import Learner, new_inverter, start_from_words
from vmmoe_jax.decoders.options import TRAINED_RECORD, DecodeOptions, DecoderConfig
from vmmoe_jax.decoders.overlap import bleu, rouge_l
from vmmoe_jax.decoders.trained import (
    BASE,
    STATISTICS,
    STEP,
    VOCABULARY,
    WEIGHTS,
    DecoderRecord,
    TrainedDecoder,
    Whitener,
    read_weights,
    restore,
)
from vmmoe_jax.settings import differences

log = logging.getLogger(__name__)

_TOKENISED_AT_ONCE = 4_096
_MAY_CHANGE = ("checkpoint_every", "validation_concepts")
_WARMUP_STEPS = 20
_DECAY = 0.6  # the last share of the run, over which the learning rate falls to zero
_FITTED = 100_000  # the most concepts that the projection's first fit reads
_WATCHED = 64  # validation concepts whose loss is logged with each checkpoint


@dataclass(frozen=True)
class Examples:
    ids: Int[np.ndarray, " n"]
    tokens: list[Int[np.ndarray, " _"]]
    too_long: int  # concepts that were left out, since none is cut

    @classmethod
    def of(cls, dataset: Dataset, ids: Int[np.ndarray, " n"], tokenizer: Any, *, max_tokens: int) -> "Examples":
        tokens = []
        for start in range(0, len(ids), _TOKENISED_AT_ONCE):
            texts = dataset.texts(ids[start : start + _TOKENISED_AT_ONCE])
            tokens += [np.array(row, np.int32) for row in tokenizer(texts, verbose=False).input_ids]
        kept = [number for number, row in enumerate(tokens) if len(row) <= max_tokens]
        return cls(ids[kept], [tokens[number] for number in kept], len(ids) - len(kept))

    def __len__(self) -> int:
        return len(self.ids)

    def epoch(self, batch_tokens: int, rng: np.random.Generator) -> list[Int[np.ndarray, " _"]]:
        """Every example once, among others of its length, so that next to nothing is padding."""
        order = rng.permutation(len(self))
        lengths = np.array([len(self.tokens[row]) for row in order])
        batches = [order[rows] for rows in batches_by_length(lengths, batch_tokens)]
        return [batches[number] for number in rng.permutation(len(batches))]

    def batches(self, batch_tokens: int, *, seed: int, skip: int) -> Iterator[Int[np.ndarray, " _"]]:
        """Endless, and a function of the seed alone, so resuming needs only the step."""
        epochs = (self.epoch(batch_tokens, np.random.default_rng([seed, number])) for number in count())
        return islice((batch for epoch in epochs for batch in epoch), skip, None)


def train_decoder(config: DecoderConfig, data: Path, out: Path) -> dict[str, Any]:
    """Trains, or carries on from the last checkpoint. Ends by scoring the round trip on held-out text."""
    dataset = Dataset(data)
    dataset.require_text("training a decoder")
    if not (begun := (out / TRAINED_RECORD).exists() and DecoderRecord.read(out)):
        require_vacant(out, what="a decoder")
    with sole_writer(out):
        if begun and (out / WEIGHTS).exists():  # with no checkpoint there is nothing to lose by starting afresh
            dataset = _as_begun(begun, config, dataset, out)
        held_out = dataset.unseen_sample(Split.VALIDATION, config.validation_concepts)
        for leftover in out.glob(f".*{PARTIAL}"):  # half a checkpoint, from a kill
            leftover.unlink()
        _train(DecoderRecord(config, dataset.space, dataset.snapshot), dataset, held_out[:_WATCHED], out)
    return {"decoder": str(out), "config": asdict(config), "validation": _round_trip(dataset, held_out, out)}


def _as_begun(record: DecoderRecord, config: DecoderConfig, dataset: Dataset, out: Path) -> Dataset:
    """The data set that training began with, provided that today's command only carries it on."""
    before, after = asdict(record.config), asdict(config)
    free = (*_MAY_CHANGE, "steps") if config.steps > record.config.steps else _MAY_CHANGE
    if changed := differences({key: value for key, value in before.items() if key not in free}, after):
        raise UserError(f"{out} holds a decoder with other settings ({changed}): restore them, or change --out")
    record.space.require_same(dataset.space, ours=f"the decoder in {out}", theirs=f"the data set {dataset.path}")
    return Dataset(dataset.path, snapshot=record.snapshot)


def _train(record: DecoderRecord, dataset: Dataset, watched_ids: np.ndarray, out: Path) -> None:
    config, done = record.config, 0
    if (out / WEIGHTS).exists():
        weights = read_weights(out)
        if (done := int(weights[STEP])) == config.steps:
            return
        inverter, whiten = restore(out, record, weights)
    else:
        inverter, whiten = new_inverter(config, dataset.space.width), Whitener(dataset.statistics)

    ids = np.sort(dataset.sample(Split.TRAIN, config.max_concepts, seed=config.seed))
    examples = Examples.of(dataset, ids, inverter.tokenizer, max_tokens=config.max_tokens)
    if not len(examples):
        raise UserError(f"no training concept of {dataset.path} fits in max_tokens={config.max_tokens}")
    log.info("Training on %s concepts; %s are over max_tokens", f"{len(examples):,}", f"{examples.too_long:,}")
    watched = Examples.of(dataset, watched_ids, inverter.tokenizer, max_tokens=config.max_tokens)

    if done:
        learner = Learner(inverter, weights[VOCABULARY])
        learner.resume(out, done)
        record.write(out)
        log.info("Resuming from step %d", done)
    else:
        some = np.arange(0, len(examples), len(examples) // _FITTED + 1)
        start_from_words(inverter, whiten(dataset.vectors(examples.ids[some], 1)), [examples.tokens[i] for i in some])
        occurrences = np.bincount(np.concatenate(examples.tokens), minlength=inverter.encoder_decoder.config.vocab_size)
        learner = Learner(inverter, torch.from_numpy(occurrences > 0))
        record.write(out)
        dataset.statistics.save(out / STATISTICS)
        inverter.encoder_decoder.config.save_pretrained(out / BASE)
        inverter.tokenizer.save_pretrained(out / BASE)

    losses = []
    steps = tqdm(range(done + 1, config.steps + 1), desc="train", initial=done, total=config.steps, delay=1)
    for step, rows in zip(steps, examples.batches(config.batch_tokens, seed=config.seed, skip=done), strict=False):
        rng = np.random.default_rng([config.seed, step, 1])
        noise = rng.uniform(0, config.noise, (len(rows), 1)) * whiten.noise(len(rows), rng)
        vectors = whiten(dataset.vectors(examples.ids[rows], 1) + noise)
        rate = config.learning_rate * min(1, step / _WARMUP_STEPS, (config.steps + 1 - step) / (_DECAY * config.steps))
        losses.append(learner.learn(vectors, [examples.tokens[row] for row in rows], rate))
        steps.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        if step % config.checkpoint_every == 0 or step == config.steps:
            learner.save(out, step)
            steps.clear()
            log.info("Step %d: loss %.3f%s", step, fmean(losses), _watch(learner, whiten, dataset, watched))
            losses.clear()


@torch.no_grad()
def _watch(learner: Learner, whiten: Whitener, dataset: Dataset, watched: Examples) -> str:
    """The two losses part as soon as the decoder starts to read the vectors."""
    if len(watched) < 2:
        return ""
    vectors = whiten(dataset.vectors(watched.ids, 1))
    true, shuffled = (learner.loss(given, watched.tokens).item() for given in (vectors, np.roll(vectors, 1, axis=0)))
    return f"; on validation {true:.3f}, and {shuffled:.3f} with shuffled vectors"


def _round_trip(dataset: Dataset, ids: np.ndarray, out: Path) -> dict[str, Any] | None:
    if len(ids) < 2:
        return None
    texts = TrainedDecoder(out, space=dataset.space, options=DecodeOptions()).decode(dataset.vectors(ids, 1))
    truth = dataset.texts(ids)
    # Rows are decoded apart and are in random order, so moving the texts on by one is decoding shuffled vectors.
    given = {"true": texts, "shuffled": [*texts[1:], texts[0]]}
    scores = {name: {"rouge_l": rouge_l(ours, truth), "bleu": bleu(ours, truth)} for name, ours in given.items()}
    return {"concepts": len(ids), **scores}
