"""Translation as predicting a response from its prompt, beside passing the prompt's vector through unchanged."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from data_prep.dataset import Dataset
from data_prep.document import Document, Role
from data_prep.errors import UserError
from data_prep.files import local_path
from data_prep.prepare import check_request
from data_prep.sources import Source
from data_prep.splits import Split, held_out_split
from vmmoe_jax import api, metrics
from vmmoe_jax.config import load_config
from vmmoe_jax.decoders.base import Decoder, DecoderRequest, NearestDecoder, open_decoder
from vmmoe_jax.decoders.nearest import SampledBank
from vmmoe_jax.decoders.overlap import bleu
from vmmoe_jax.evaluation.pool import draw_pool
from vmmoe_jax.evaluation.ranking import Figures, Scorer, blocks, compare, require_finite
from vmmoe_jax.inference import encoders
from vmmoe_jax.inference.model import Model
from vmmoe_jax.inference.stored import holds_model
from vmmoe_jax.training.run import Run

PAIR = [Role.PROMPT, Role.RESPONSE]
BANK_CONCEPTS = 400_000  # drawn from training, of which about half are responses


def run(
    config: str,
    source: list[str],
    out: Path,
    *,
    overrides: list[str],
    encoder: str,
    max_concepts: int | None,
    split: str,
    decoder: str,
    samples: int,
) -> dict[str, Any]:
    """Refuses what it can before it prepares `out/data`, and again before it trains `out/run`."""
    load_config(config, overrides)
    data, trained = local_path(out) / "data", local_path(out) / "run"
    sources = [Source.parse(spec, default_kind="parallel") for spec in source]
    check_request(sources, data, 2, max_concepts)
    for each in sources:
        require_parallel(each)
    loaded = encoders.load_encoder(encoder)
    dataset = api.prepare(sources, data, encoder=loaded, max_concepts=max_concepts)
    if holds_model(trained) and Run.open(trained).snapshot != dataset.snapshot:  # it would resume without the new pairs
        raise UserError(f"{trained} began on other sources: choose a new --out")
    pairs, bank = HeldOutPairs(dataset, held_out_split(split)), partial(training_responses, dataset)
    opened = open_decoder(DecoderRequest(decoder, dataset.space, dataset.statistics.typical_norm, lambda: loaded, bank))
    model = api.train(config, dataset, trained, overrides=overrides)
    return study_translation(model, pairs, opened, samples=samples) | {"step": model.step, "data": dataset.summary()}


def require_parallel(source: Source) -> None:
    first = next((item for item in source.documents() if isinstance(item, Document)), None)
    if first is None or [passage.role for passage in first.passages] != PAIR:
        raise UserError(f"{source.location} gives no pairs: name no kind for a file, or add ,schema=parallel for rows")


def training_responses(dataset: Dataset) -> SampledBank:
    """What `nearest` retrieves from. With prompts in it, the nearest text would often be in the wrong language."""
    ids = np.sort(dataset.sample(Split.TRAIN, BANK_CONCEPTS, seed=0))
    ids = ids[dataset.roles(ids, 1) == Role.RESPONSE]
    return SampledBank(dataset.vectors(ids, 1), dataset.texts(ids))


class HeldOutPairs:
    """A pool's pairs of one concept a side. The candidates are their distinct responses, and never a prompt."""

    def __init__(self, dataset: Dataset, split: Split) -> None:
        pool = draw_pool(dataset, split, None, np.random.default_rng(0))
        documents = pool.by_document(dataset.roles(pool.starts, pool.lengths)) if pool else []
        whole = np.flatnonzero([roles.tolist() == PAIR for roles in documents])
        if pool is None or len(whole) < 2:
            raise UserError(f"{dataset.path} has too few pairs in its {split.name.lower()} split: give more of them")
        rows = pool.bounds[whole]
        self.prompts, self.responses = pool.vectors[rows], pool.vectors[rows + 1]
        self.prompt_texts, self.references = dataset.texts(pool.ids[rows]), dataset.texts(pool.ids[rows + 1])
        candidates, self.true = np.unique(pool.candidate[rows + 1], return_inverse=True)
        self.candidates = pool.candidates[candidates]
        self.summary = {
            "split": split.name.lower(),
            "pairs": len(rows),
            "pairs_over_budget": len(documents) - len(rows),
            "pool_size": len(candidates),
            "targets_in_training": float(dataset.occurs_in_training(pool.hashes[rows + 1]).mean()),
        }


def study_translation(model: Model, pairs: HeldOutPairs, decoder: Decoder, *, samples: int) -> dict[str, Any]:
    """`samples` of the pairs are decoded."""
    rng, count = np.random.default_rng(0), len(pairs.prompts)
    roles = list(np.full((count, 1), Role.PROMPT, np.uint8))
    reading = model.read_documents(list(pairs.prompts[:, None]), roles=roles)
    require_finite(reading.predictions, "the model predicted a vector")
    vectors = {"model": reading.predictions, "source": pairs.prompts, "ceiling": pairs.responses}
    directions = metrics.unit(pairs.candidates)
    ranks = {
        "model": _ranks(reading.queries, model.scorer(pairs.candidates, shortlist=True), pairs.true),
        "source": _ranks(pairs.prompts, lambda prompts: prompts @ directions.T, pairs.true),
    }
    figures: dict[str, Figures] = {
        name: {"accuracy": 1.0 * (own == 1), "mrr": 1 / own, "cosine": metrics.cosine(vectors[name], pairs.responses)}
        for name, own in ranks.items()
    }
    chosen = rng.permutation(count)[:samples]
    texts = {name: decoder.decode(own[chosen]) for name, own in vectors.items()}
    references = [pairs.references[index] for index in chosen]
    scores = {
        name: {metric: float(values.mean()) for metric, values in figures.get(name, {}).items()}
        | {"bleu": bleu(texts[name], references)}
        for name in vectors
    }
    return {
        **pairs.summary,
        **scores,
        "against_source": compare(figures["model"], figures["source"], np.ones(count, int), rng),
        "retrieved": isinstance(decoder, NearestDecoder),
        "samples": [
            {"prompt": pairs.prompt_texts[index], "truth": pairs.references[index]} | dict(zip(texts, own, strict=True))
            for index, *own in zip(chosen, *texts.values(), strict=True)
        ],
    }


def _ranks(queries: Any, scorer: Scorer, true: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    ranks = np.empty(len(true), np.int64)
    for block in blocks(len(true)):
        scores = np.asarray(scorer(queries[block]))
        require_finite(scores, "the model gave a score")
        is_true = np.arange(scores.shape[1]) == true[block, None]
        ranks[block] = metrics.rank(scores[is_true], scores, ~is_true)
    return ranks
