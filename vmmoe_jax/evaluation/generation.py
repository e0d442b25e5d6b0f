"""The `generation` part of an evaluation: the closed loop, samples against the mean, and the way to an ending."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Float32

from data_prep.splits import Split
from vmmoe_jax.allocator import release_freed_memory
from vmmoe_jax.evaluation.held_out import HeldOut
from vmmoe_jax.evaluation.judge import CRITERIA, Judge, prompts_for
from vmmoe_jax.evaluation.middles import OPENINGS, Fitted, Middles, Spans
from vmmoe_jax.evaluation.pool import Pool, domain_rng
from vmmoe_jax.evaluation.report.tables import MODES
from vmmoe_jax.evaluation.rollouts import OPENING, Rollouts, Snap, Steps
from vmmoe_jax.evaluation.sample import CONTEXT_CONCEPTS
from vmmoe_jax.evaluation.text_scores import RoundTrip
from vmmoe_jax.inference.model import Model
from vmmoe_jax.inference.options import Sampling
from vmmoe_jax.inference.products import products_with
from vmmoe_jax.metrics import cosine, unit

log = logging.getLogger(__name__)

_POSITIONS, _SPANS = 4, 8  # for each rollout: to look one step ahead, and to go to an ending
DRAWS = 8
_CONTEXT = 32

Positions = tuple[Pool, np.ndarray]  # and some of its rows


@dataclass(frozen=True)
class GenerationEvaluator:
    held_out: HeldOut
    rollouts: int = 32  # for each domain
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    decoder: RoundTrip | None = None  # without one, outputs are snapped to training concepts
    judge: Callable[[], Judge] | None = None
    judge_samples: int = 0  # for each line of a domain's table

    def run(self, models: Mapping[str, Model]) -> dict[str, Any]:
        return self._record(self._of_domain(models, name) for name in self.held_out.dataset.domains)

    @contextmanager
    def started(self, models: Mapping[str, Model]) -> Iterator[Callable[[], dict[str, Any]]]:
        """`run` on a thread, beside the caller's work. Gives a function that waits for its result."""
        thread = ThreadPoolExecutor(1)
        try:
            figures = thread.map(functools.partial(self._of_domain, models), self.held_out.dataset.domains)
            yield functools.partial(self._record, figures)
        finally:
            thread.shutdown(cancel_futures=True)

    def _record(self, by_domain: Iterable[dict[str, Any] | None]) -> dict[str, Any]:
        named = zip(self.held_out.dataset.domains, by_domain, strict=True)
        domains = {name: figures for name, figures in named if figures}
        return {"sampling": dataclasses.asdict(self.sampling), "decoded": bool(self.decoder), "domains": domains}

    def _of_domain(self, models: Mapping[str, Model], domain: str) -> dict[str, Any] | None:
        seed = 0  # the same openings, whatever the samples' seed
        pool = next(self.held_out.pools(domain), None)
        training, tuning = (self.held_out.fitting_pool(split, domain) for split in (Split.TRAIN, Split.VALIDATION))
        if not (pool and training and tuning):
            return None
        if not (rollouts := Rollouts(pool, training, self.rollouts, domain_rng(seed, domain, "rollouts"))):
            return None
        log.info("%r: generating from %d openings", domain, len(rollouts))
        release_freed_memory()
        round_trip = self.decoder or self._retrieval(training)
        if np.array_equal(pool.lengths, tuning.lengths) and np.array_equal(pool.hashes, tuning.hashes):
            tuning = pool  # so that what tuning has ranked is not ranked again
        middles = functools.cache(lambda: self._middles(pool, tuning, training, domain))
        ahead = [
            (part, domain_rng(seed, domain, "draws").permutation(part.positions)[: _POSITIONS * self.rollouts])
            for part in (pool, tuning)
        ]

        def snap(vectors: np.ndarray) -> np.ndarray:
            return round_trip(vectors)[1]

        def line(outputs: Steps, counted: np.ndarray, mode: str) -> dict[str, Any]:
            coherence = self._coherence(rollouts, outputs, counted, None if mode == "real" else round_trip)
            return rollouts.measure(outputs, counted, quantised=mode == "quantised") | {"coherence": coherence}

        def of_model(model: Model) -> dict[str, Any]:
            tag, heads = domain if domain in model.domains else None, {}
            figures: dict[str, Any] = {}
            if model.config.sample_head:
                heads["sample"] = self.sampling
                figures["one_step"] = one_step(model, tag, ahead[0], ahead[1], self.sampling, snap)
            heads["mean"] = dataclasses.replace(self.sampling, temperature=0)
            figures["closed_loop"] = {
                head: {mode: line(*rollouts.made(mode, model, tag, sampling, snap), mode) for mode in MODES}
                for head, sampling in heads.items()
            }
            if model.config.endings:
                release_freed_memory()
                scorer = model.scorer(pool.candidates, shortlist=True)
                figures["middles"] = [one.measure(model, tag, scorer, np.random.default_rng(seed)) for one in middles()]
            return figures

        return {
            "rollouts": len(rollouts),
            "real": line(rollouts.real, rollouts.within, "real"),
            "models": {name: of_model(model) for name, model in models.items()},
        }

    def _middles(self, pool: Pool, tuning: Pool, training: Pool, domain: str) -> list[Middles]:
        @functools.cache
        def spans(part: Pool, opening: int) -> Spans:
            return Spans(part, opening, _SPANS * self.rollouts, domain_rng(0, domain, "spans"))

        fitted = Fitted(training)
        return [Middles(spans(pool, n), spans(tuning, n), fitted) for n in OPENINGS if spans(pool, n)]

    def _retrieval(self, training: Pool) -> RoundTrip:
        cosines, ids = products_with(unit(training.vectors)), training.ids

        def round_trip(vectors: np.ndarray) -> tuple[list[str], np.ndarray]:
            rows = cosines(vectors).argmax(1)
            return self.held_out.training.texts(ids[rows]) if self.judge else [], training.vectors[rows]

        return round_trip

    def _coherence(
        self, rollouts: Rollouts, outputs: Steps, counted: np.ndarray, round_trip: RoundTrip | None
    ) -> float | None:
        """The judge's mean rating of one step in each of a few rollouts, after the steps before it."""
        if not self.judge:
            return None
        rng, prompts = np.random.default_rng(self.sampling.seed), []
        for ids, steps, length in list(zip(rollouts.ids, outputs, counted.sum(1), strict=True))[: self.judge_samples]:
            stop = 1 + int(rng.random() * length)
            made = round_trip(steps[:stop][-CONTEXT_CONCEPTS - 1 :])[0] if round_trip else []
            *context, last = [*self.held_out.dataset.texts(ids[: OPENING + (0 if round_trip else stop)]), *made]
            prompts.append(
                dict(zip(CRITERIA, prompts_for(context[-CONTEXT_CONCEPTS:], last), strict=True))["coherence"]
            )
        ratings = self.judge().rate(prompts)
        return None if np.isnan(ratings).all() else float(np.nanmean(ratings))


def energy_score(
    draws: Float32[np.ndarray, "n draws width"], truth: Float32[np.ndarray, "n width"]
) -> Float[np.ndarray, " n"]:
    """`E|X - y| - E|X - X'| / 2`, without bias. Lower is better, and only the true distribution gives the least."""
    count = draws.shape[1]
    apart = np.linalg.norm(draws[:, :, None] - draws[:, None], axis=-1).sum((1, 2)) / max(count * (count - 1), 1)
    return np.linalg.norm(draws - truth[:, None], axis=-1).mean(1) - apart / 2


def one_step(
    model: Model, domain: str | None, scored: Positions, tuning: Positions, sampling: Sampling, snap: Snap
) -> dict[str, Any]:
    (stretched, details, truth), (_, tuned, tuned_truth) = (_read_up_to(model, domain, *at) for at in (scored, tuning))
    # The control. White noise as large as the mean's error is the spread that the energy score rewards most.
    noise = np.random.default_rng(sampling.seed).normal(size=(len(truth), DRAWS, truth.shape[1]))
    noise *= np.sqrt(np.square(tuned["expected"] - tuned_truth).mean())
    heads = {
        "sample": model.draws(details["sample"], dataclasses.replace(sampling, drafts=DRAWS)),
        "mean_with_noise": (details["expected"][:, None] + noise).astype(np.float32),
        "mean": stretched[:, None],
        "unstretched_mean": details["expected"][:, None],
        "real": truth[:, None],
    }
    figures: dict[str, Any] = {"positions": len(truth)}
    for name, draws in heads.items():
        again = snap(draws[:, 0])
        figures[name] = {
            "energy_score": float(energy_score(draws, truth).mean()),
            "round_trip_to_itself": float(cosine(again, draws[:, 0]).mean()),
            "round_trip_to_truth": float(cosine(again, truth).mean()),
        }
    return figures


def _read_up_to(model: Model, domain: str | None, pool: Pool, rows: np.ndarray) -> tuple[np.ndarray, Any, np.ndarray]:
    """At each row, the prediction, what the sample head needs, and the truth."""
    firsts = np.maximum(pool.bounds[pool.document[rows]], rows + 1 - _CONTEXT)
    contexts, roles = (
        [part[a : b + 1] for a, b in zip(firsts, rows, strict=True)] for part in (pool.vectors, pool.roles)
    )
    reading = model.read_documents(contexts, domain=domain, roles=roles, keep=("sample", "expected"))
    lasts = np.cumsum(rows + 1 - firsts) - 1
    return reading.predictions[lasts], jax.tree.map(lambda part: part[lasts], reading.details), pool.vectors[rows + 1]
