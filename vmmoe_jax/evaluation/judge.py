"""LLM-as-judge: the prompts, the ratings, and a check that they mean anything.

`judge_local` and `judge_endpoint` do the asking.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from data_prep.errors import UserError
from vmmoe_jax.evaluation.ranking import CONFIDENCE, RESAMPLES
from vmmoe_jax.evaluation.sample import Sample
from vmmoe_jax.evaluation.text_scores import Decoded

CRITERIA = {
    "coherence": "How naturally does the continuation follow from the passage?",
    "domain_fidelity": "How well does the continuation keep to the passage's subject and style?",
    "reasoning": "How well does the continuation agree with the passage's facts and logic?",
}
RATINGS = (1, 2, 3, 4, 5)
PASSAGE_CHARACTERS = 1_000
CONTINUATION_CHARACTERS = 500
MIN_PAIRS = 10

# The *entries* of a position are its systems' texts, then these two.
TRUTH, SHUFFLED = -2, -1


class Judge(Protocol):
    @property
    def name(self) -> str:
        """Fit to publish: no path and no address."""
        ...

    def rate(self, prompts: Sequence[str]) -> Float[np.ndarray, " prompts"]:
        """From 1 to 5, or NaN where the judge gave no rating."""
        ...


def judge_for(name: str | None, url: str | None) -> Callable[[], Judge] | None:
    """A local model is loaded only when its turn comes, so that its failure costs no other score."""
    if not name:
        if url:
            raise UserError("--judge-url needs --judge, the name of a model on that server")
        return None
    if "://" in name:
        raise UserError("--judge takes a model's name: give a server as --judge MODEL --judge-url URL")
    if url is not None:
        from vmmoe_jax.evaluation.judge_endpoint import EndpointJudge

        endpoint = EndpointJudge(name, url)
        return lambda: endpoint

    @functools.cache
    def load() -> Judge:
        from vmmoe_jax.evaluation.judge_local import LocalJudge

        return LocalJudge(name)

    return load


def prompts_for(context: Sequence[str], continuation: str) -> list[str]:
    """One for each criterion. What varies most comes last, so that a judge can reuse its work on the rest."""
    passage = " ".join(context)[-PASSAGE_CHARACTERS:]
    return [
        f"Passage:\n{passage}\n\nContinuation:\n{continuation[:CONTINUATION_CHARACTERS]}\n\n"
        f"Answer with one digit, from 1 (very badly) to 5 (very well). {question}"
        for question in CRITERIA.values()
    ]


def ratings_of(
    judge: Judge, sample: Sample, decoded: Decoded, count: int
) -> Iterator[Float[np.ndarray, "entries criteria"]]:
    """A position at a time, so that a caller keeps what came before a failure."""
    for number, position in enumerate(tqdm(sample.positions[:count], desc="judge", unit=" positions", delay=1)):
        entries = [*(texts[number] for texts in decoded.texts), position.reference, position.shuffled]
        prompts = [prompt for entry in entries for prompt in prompts_for(position.context, entry)]
        distinct = list(dict.fromkeys(prompts))
        rating = dict(zip(distinct, judge.rate(distinct), strict=True))
        yield np.reshape([rating[prompt] for prompt in prompts], (len(entries), len(CRITERIA)))


def judge_scores(sample: Sample, ratings: Float[np.ndarray, "positions entries criteria"]) -> dict[str, Any]:
    """A reply that held no rating is counted, and left out of every mean."""
    means = mean_ratings(sample, ratings)
    return {
        "positions": len(ratings),
        "ratings": ratings.size,
        "unparsed": int(np.isnan(ratings).sum()),
        **means["models"][sample.models[0]],
        **means,
        **_separation(ratings[:, [TRUTH, SHUFFLED]].mean(-1)),
    }


def mean_ratings(sample: Sample, ratings: Float[np.ndarray, "positions entries criteria"]) -> dict[str, Any]:
    means = [dict(zip(CRITERIA, entry, strict=True)) for entry in np.ma.masked_invalid(ratings).mean(0).tolist()]
    return sample.by_system(means[:TRUTH]) | {"truth": means[TRUTH], "shuffled": means[SHUFFLED]}


def auc(higher: Sequence[float] | np.ndarray, lower: Sequence[float] | np.ndarray) -> float:
    """The chance that one of `higher` exceeds one of `lower`. A tie counts half."""
    ordered = np.sort(lower)
    below = ordered.searchsorted(higher, side="left") + ordered.searchsorted(higher, side="right")
    return float(below.mean() / (2 * len(ordered)))


def _separation(pairs: Float[np.ndarray, "positions 2"]) -> dict[str, Any]:
    """Whether true next concepts are rated above shuffled ones."""
    pairs = pairs[~np.isnan(pairs).any(1)]
    interval = None
    if len(pairs) >= MIN_PAIRS:
        rng = np.random.default_rng(0)
        resampled = [auc(*rng.choice(pairs, len(pairs)).T) for _ in range(RESAMPLES)]
        interval = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return {
        "auc": auc(*pairs.T) if len(pairs) else None,
        "auc_interval": interval,
        "tells_apart": interval is not None and interval[0] > 0.5,
    }
