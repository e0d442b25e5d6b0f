"""Training thought slots on a data set's texts, and measuring how much of a held-out text they keep."""

import logging
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from data_prep.dataset import Dataset
from data_prep.encoder import load_encoder, locate
from data_prep.errors import UserError
from data_prep.files import user_cache
from data_prep.splits import Split, held_out_split
from data_prep.token_states import TokenEncoder, TokenStates
from vmmoe_jax.allocator import keep_freed_memory
from vmmoe_jax.decoders.options import SLOTS_RECORD, slots_folder
from vmmoe_jax.evaluation.report.charts import Series, chart, curve
from vmmoe_jax.evaluation.report.page import write_page
from vmmoe_jax.inference.encoders import SLOTS_POOLING
from vmmoe_jax.studies.slots.codec import ThoughtSlots, save_slots
from vmmoe_jax.studies.slots.config import MODES, SlotConfig
from vmmoe_jax.studies.slots.model import END, UNSEEN
from vmmoe_jax.studies.slots.training import Epochs, Vocabulary, train_autoencoder
from vmmoe_jax.training.run import STUDY_RECORD, Folder, Study

log = logging.getLogger(__name__)

REPORT = "report.html"
_SAMPLES, _ROWS = 6, 1_024


def train_slots(config: SlotConfig, data: Path, out: Path, *, encoder: str | None, held_out: str) -> dict[str, Any]:
    """Trains from wherever the run in `out` stopped, and scores on the `held_out` split."""
    split = held_out_split(held_out)
    keep_freed_memory()
    begun = Study.open(out).settings if (out / STUDY_RECORD).exists() and Folder(out).has_begun() else {}
    if (out / SLOTS_RECORD).exists() and config.train.steps > begun.get("train.steps", 0):
        raise UserError(
            f"{out} holds finished slots, and more steps would change the space of all that was made with them: "
            f"copy the folder, delete the copy's {SLOTS_RECORD}, and train the copy"
        )
    dataset = Dataset(data, snapshot=begun.get("--data"))  # as it was, whatever has been added since
    dataset.require_text("training slots")
    if slots_folder(encoder) if encoder else dataset.space.pooling == SLOTS_POOLING:
        raise UserError("slots are made from token states, which slots lack: name a transformers model with --encoder")
    base = load_encoder(encoder or locate(dataset.space), max_tokens=config.model.max_tokens)
    embeddings = base.token_embeddings()
    study = Study(out, config.flat() | {"--data": dataset.snapshot, "--encoder": base.space.revision})
    study.require_place()  # before the slow part

    cache = user_cache() / "token-states"
    log.info("Token states are kept in %s, which may be deleted afterwards", cache)
    splits = dict.fromkeys([Split.TRAIN, Split.VALIDATION, split])
    chosen = {one: _texts(dataset, one, base, config) for one in splits}
    states = {one: TokenStates(texts, base, cache) for one, (texts, _) in chosen.items()}
    vocabulary, rows = Vocabulary(states[Split.TRAIN], of=len(embeddings)), config.train.rows
    training = Epochs(states[Split.TRAIN], vocabulary, rows=rows, seed=config.train.seed)
    validation = Epochs(states[Split.VALIDATION], vocabulary, rows=rows, seed=0)
    sizes, weights = train_autoencoder(config, study, training, validation, embeddings)
    save_slots(out, config, sizes, base.space, weights)

    slots = ThoughtSlots(out)
    slots.base = base
    result = study.summary() | {
        "config": config.flat(),
        "encoder": base.space.encoder,
        "parameters": slots.model_def.parameters(),
        "split": split.name.lower(),
        "too_long": chosen[split][1],
        **measure(slots, states[split], vocabulary),
        "report": str(out / REPORT),
    }
    _report(result, study)
    return result


def _texts(dataset: Dataset, split: Split, encoder: TokenEncoder, config: SlotConfig) -> tuple[list[str], int]:
    """Distinct ones in random order, and how many more were over the budget. None held out occurs in training."""
    if split == Split.TRAIN:
        ids = dataset.sample(split, config.data.training_texts, seed=0)
    else:
        ids = dataset.unseen_sample(split, config.data.held_out_texts)
    texts = list(dict.fromkeys(dataset.texts(ids)))
    kept = list(compress(texts, encoder.count_tokens(texts) <= encoder.space.max_tokens))
    if len(kept) < 2:
        raise UserError(
            f"the {split.name.lower()} split of {dataset.path} has fewer than two texts of its own within "
            f"model.max_tokens={encoder.space.max_tokens}: prepare more documents, or raise that"
        )
    return kept, len(texts) - len(kept)


def measure(slots: ThoughtSlots, texts: TokenStates, vocabulary: Vocabulary) -> dict[str, Any]:
    """Each mode's scores from a text's own slots, and from those of the text before it, which is a random one."""
    parts = []
    for start in range(0, len(texts), _ROWS):
        batch = vocabulary.batch(texts, np.arange(start, min(start + _ROWS, len(texts))))
        parts.append((slots.apply("encode", batch.states, batch.real), batch.real, batch.words))
    own, real, words = map(np.concatenate, zip(*parts, strict=True))
    scores, written = {}, {}
    for mode in MODES:
        if mode == "teacher_forced":
            written[mode], control = (slots.apply(mode, given, words) for given in (own, np.roll(own, 1, axis=0)))
        else:  # it sees nothing but the slots, so another text's slots give that text's result
            written[mode] = slots.apply(mode, own)
            control = np.roll(written[mode], 1, axis=0)
        stops = mode != "teacher_forced"
        scores[mode] = accuracy(written[mode], words, real, stops=stops)
        scores[mode]["control"] = accuracy(control, words, real, stops=stops)["tokens"]
    samples = zip(texts.texts[:_SAMPLES], slots.spell(written["quantised"][:_SAMPLES]), strict=True)
    return {
        "texts": len(texts),
        "tokens": int(real.sum()),
        "unseen_tokens": int((words == UNSEEN).sum()),
        "accuracy": scores,
        "samples": [{"text": text, "rebuilt": rebuilt} for text, rebuilt in samples],
    }


def accuracy(
    written: Int[np.ndarray, "n length"],
    words: Int[np.ndarray, "n length"],
    real: Bool[np.ndarray, "n length"],
    *,
    stops: bool,
) -> dict[str, float]:
    """The shares of tokens that are right in their place, and of texts that are right from start to end."""
    if stops:
        written = np.where((written == END).cumsum(1) > 0, END, written)
    right, to_the_end = written == words, np.arange(real.shape[1]) <= real.sum(1, keepdims=True)
    return {"tokens": float(right[real].mean()), "texts": float((right | ~to_the_end).all(1).mean())}


def _report(result: dict[str, Any], study: Study) -> None:
    history = study.history()
    losses = [
        Series("validation", curve(history, "validation/loss"), 0),
        Series("training", curve(history, "loss"), 0, dashed=True),
    ]
    accuracies = [Series("validation", curve(history, "validation/accuracy"), 0)]
    plots = [chart("Loss", "step", losses), chart("Teacher-forced token accuracy", "step", accuracies, from_zero=True)]
    write_page(study.folder / REPORT, "studies/slots/slots.html", result=result, modes=MODES, plots=plots)
