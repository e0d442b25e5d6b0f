"""A trained network on one device, reading documents of any length. NumPy in, NumPy out."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from data_prep.errors import UserError
from vmmoe_jax import prng
from vmmoe_jax.heads.mean import Candidates
from vmmoe_jax.heads.rank import Query
from vmmoe_jax.inference.options import Sampling
from vmmoe_jax.inference.products import products_with, rough_type
from vmmoe_jax.model.definition import StoredModel, Weights
from vmmoe_jax.model.inputs import NO_DOMAIN, Inputs, Window, pack
from vmmoe_jax.model.network import Network
from vmmoe_jax.training.cpu_compiler import cpu_options

_POSITIONS_A_CALL = 2048
_QUERIES_A_CALL = 64
_RERANKED_A_CALL = 32
_SHORT_CONTEXT = 32  # up to this length, a copy for each position costs less than a call for each window
_KEY_STEP = 64
_TOP_K_GROUP = 8
_CANDIDATES_A_CALL = 1024
_SAMPLES_A_CALL = 1024

Samples = Float32[np.ndarray, "n drafts width"]


@dataclass(frozen=True)
class Queries:
    """All that scoring needs to know of some positions. Indexing picks positions."""

    query: Any  # the scoring head's outputs: a position to a row, with a length of one
    window: Int[np.ndarray, " n"]  # each one's place in `contexts`
    contexts: Float32[np.ndarray, "windows keys width"]

    def __getitem__(self, index: Any) -> "Queries":
        return Queries(jax.tree.map(lambda array: array[index], self.query), self.window[index], self.contexts)


Scorer = Callable[[Queries], Float32[np.ndarray, "n candidates"]]


@dataclass(frozen=True)
class Reading:
    """The documents' concepts, end to end. Row `t` is about the concept after concept `t`."""

    predictions: Float32[np.ndarray, "concepts width"]
    expert_usage: Float32[np.ndarray, "documents layers experts"]  # concepts routed to each
    details: dict[str, Any]  # what `read` was asked to keep

    @property
    def queries(self) -> Queries:
        """For a `Scorer`."""
        return self.details["query"]


class Predictor:
    def __init__(self, stored: StoredModel, *, brief: bool = False) -> None:
        """If it is `brief`, it will be called only a few times, and so compiles in haste."""
        self.window, self.stride = stored.longest_window, max(stored.longest_window // 2, 1)
        self.config, self.model_def, self.weights = stored.config.model, stored.model_def, stored.weights()
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._compiler_options = cpu_options(jax.default_backend(), self.model_def.parameters(), brief=brief)

    def run(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """`function(network, *arguments)`, compiled when first met with `jax.jit`'s `options`."""
        if function not in self._compiled:

            def merged(weights: Weights, *rest: Any) -> Any:
                return function(self.model_def.merge(weights), *rest)

            merged.__name__ = function.__name__  # for profiles and the compilation cache
            options["compiler_options"] = self._compiler_options | options.get("compiler_options", {})
            self._compiled[function] = jax.jit(merged, **options)
        return self._compiled[function](self.weights, *arguments)

    def read(
        self,
        documents: Sequence[np.ndarray],
        roles: np.ndarray,
        *,
        domain: int = NO_DOMAIN,
        keep: Sequence[str] = ("query",),
    ) -> Reading:
        """`keep` names fields of the network's `Outputs`, or heads, or `query` for the head that scores."""
        config, vectors = self.config, np.concatenate(documents, dtype=np.float32)
        sizes = [len(document) for document in documents]
        owner = np.repeat(np.arange(len(sizes)), sizes)
        usage, kept = np.zeros((len(sizes), config.layers, config.experts), np.float32), None

        length = bucket(min(max(sizes), self.window))
        layout = _fill_rows(self._windows(sizes, domain), length)
        rows_a_call = min(bucket(len(layout), least=1), max(_POSITIONS_A_CALL // length, 1))
        layout += [[]] * (-len(layout) % rows_a_call)
        done, contexts, window = -1, [], np.empty(len(vectors), int)
        for first in range(0, len(layout), rows_a_call):
            inputs, index = pack(layout[first : first + rows_a_call], vectors, roles, length=length)
            wanted, routed, context = jax.device_get(self.run(_read, inputs, tuple(keep), static_argnums=2))
            kept = kept or jax.tree.map(lambda part: np.empty((len(vectors), *part.shape[2:]), part.dtype), wanted)
            # Windows overlap. A concept is taken from the first that holds it, where it has the most context.
            concepts, firsts = np.unique(np.where(inputs.real & (index > done), index, -1), return_index=True)
            concepts, places = concepts[concepts >= 0], np.unravel_index(firsts[concepts >= 0], index.shape)
            for whole, part in zip(jax.tree.leaves(kept), jax.tree.leaves(wanted), strict=True):
                whole[concepts] = part[places]
            np.add.at(usage, owner[concepts], routed[places])
            done, window[concepts] = concepts[-1], first + places[0]
            contexts += [context] if "query" in keep else []
        assert kept
        require_numbers(kept)
        if contexts:
            kept["query"] = Queries(
                jax.tree.map(lambda part: part[:, None], kept["query"]), window, np.concatenate(contexts)
            )
        return Reading(kept.pop("predictions"), usage, kept)

    def scorer(self, candidates: Float[np.ndarray, "candidates width"], *, reranks: bool) -> Scorer:
        """A pair's score is the same in any company. A window's positions go together, to share its cosines."""
        parts = self._prepared(candidates)

        def score(queries: Queries) -> np.ndarray:
            scores = np.empty((len(queries.window), len(candidates)), np.float32)
            shared = reranks or queries.contexts.shape[1] > _SHORT_CONTEXT
            for rows, filled, context in _in_calls(queries, _QUERIES_A_CALL, shared=shared):
                query = jax.tree.map(lambda array: array.swapaxes(0, int(shared)), queries[filled].query)
                for columns, prepared, real in parts:
                    scored = np.asarray(self.run(_score, query, context, prepared, real))
                    scores[rows, columns] = scored.reshape(len(filled), -1)[: len(rows), : real.sum()]
            return require_numbers(scores)

        return score

    def shortlist_scorer(self, candidates: Float[np.ndarray, "candidates width"], size: int) -> Scorer:
        """Reranks only each position's best `size`, and the rest keep their order below. It serves only to rank."""
        prepared = jax.device_get([part for _, part, _ in self._prepared(candidates)])
        directions, priors = (np.concatenate(each)[: len(candidates)] for each in zip(*prepared, strict=True))
        retrieve, directions = products_with(directions, rough=True), directions.astype(rough_type(directions))
        real = np.ones(min(size, len(candidates)), bool)

        def score(queries: Queries) -> np.ndarray:
            scores = retrieve(queries.query.summed[:, 0]) + priors
            chosen, shared = top_k(scores, len(real)), queries.contexts.shape[1] > _SHORT_CONTEXT
            reranked = np.empty(chosen.shape, np.float32)
            for rows, filled, context in _in_calls(queries, _RERANKED_A_CALL, shared=shared):
                shortlists = Candidates(directions.take(chosen[filled], 0), priors[chosen[filled]])
                scored = self.run(_score, *_visible_only(queries[filled].query, context), shortlists, real)
                reranked[rows] = np.asarray(scored)[: len(rows), 0]
            scores += (require_numbers(reranked) - np.take_along_axis(scores, chosen, 1)).min(1, keepdims=True)
            np.put_along_axis(scores, chosen, reranked, 1)
            return scores

        return score

    def sample(self, condition: Any, sampling: Sampling, turn: int) -> tuple[Samples, Samples]:
        """At the space's typical norm, and as the head gave them: shorter, by what it leaves undecided.

        The conditions are the sample head's outputs, with a length of one. Each `turn` has its own noise.
        """
        seeds, guidance = np.array([sampling.seed, turn], np.uint32), sampling.guidance
        arguments = condition, seeds, float(sampling.temperature), None if guidance == 1 else guidance, sampling.drafts
        return require_numbers(jax.device_get(self.run(_sample, *arguments, static_argnums=5)))

    def sample_many(self, conditions: Any, sampling: Sampling) -> Samples:
        """For any number of a `Reading`'s positions, a block at a time."""
        count, parts = len(jax.tree.leaves(conditions)[0]), []
        block = min(bucket(count, least=1), _SAMPLES_A_CALL // sampling.drafts)
        for turn, first in enumerate(range(0, count, block)):
            part = jax.tree.map(lambda array, at=first: padded(array[at : at + block], block)[:, None], conditions)
            parts.append(self.sample(part, sampling, turn)[0])
        return np.concatenate(parts)[:count]

    def _prepared(self, candidates: Float[np.ndarray, "candidates width"]) -> list[tuple[slice, Any, np.ndarray]]:
        """In parts of one size: each one's columns, the scoring head's `candidates`, and which of those are real."""
        size, parts = min(bucket(len(candidates)), _CANDIDATES_A_CALL), []
        for first in range(0, len(candidates), size):
            some = candidates[first : first + size].astype(np.float32)
            prepared = self.run(_candidates, padded(some, size))
            parts.append((slice(first, first + size), prepared, np.arange(size) < len(some)))
        return parts

    def _windows(self, sizes: Sequence[int], domain: int) -> Iterator[Window]:
        """A long document is read through a window that slides by half its length."""
        start = 0
        for size in sizes:
            for offset in range(0, max(size - self.window + self.stride, 1), self.stride):
                yield Window(start + offset, min(self.window, size - offset), domain)
            start += size


def require_numbers[Outputs](outputs: Outputs) -> Outputs:
    """The weights and the inputs were finite, so a NaN here is an overflow."""
    if any(np.isnan(part).any() for part in jax.tree.leaves(outputs)):
        raise UserError("the model's output is not a number: is the temperature or the guidance huge?")
    return outputs


def bucket(size: int, *, least: int = 32) -> int:
    """The next power of two, so that few shapes are ever compiled."""
    return max(1 << (size - 1).bit_length(), least)


def padded(array: np.ndarray | jax.Array, size: int) -> np.ndarray:
    return np.pad(array, [(0, size - len(array)), *[(0, 0)] * (array.ndim - 1)])


def top_k(scores: Float32[np.ndarray, "n candidates"], k: int) -> Int[np.ndarray, "n k"]:
    """The columns of each row's `k` highest, in no order. They all lie in the `k` groups with the highest maxima."""
    groups, places = scores.shape[1] // _TOP_K_GROUP, np.arange(len(scores))[:, None]
    if groups <= k:
        return np.argpartition(scores, -k)[:, -k:]
    whole = groups * _TOP_K_GROUP
    best = np.argpartition(scores[:, :whole].reshape(len(scores), -1, groups).max(1), -k)[:, -k:]
    rest = np.broadcast_to(np.arange(whole, scores.shape[1]), (len(scores), scores.shape[1] - whole))
    columns = np.hstack([*(best + start for start in range(0, whole, groups)), rest])
    return columns[places, np.argpartition(scores.take(columns + places * scores.shape[1]), -k)[:, -k:]]


def _in_calls(queries: Queries, most: int, *, shared: bool) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Groups of positions: each group, the same repeated to one size, and its `shared` context or one for each."""
    order = np.argsort(queries.window, kind="stable")
    runs = np.split(order, np.flatnonzero(np.diff(queries.window[order])) + 1) if shared else [order]
    size = min(bucket(max(map(len, runs)), least=1), most)
    for rows in (run[first : first + size] for run in runs for first in range(0, len(run), size)):
        filled = np.resize(rows, size)
        yield rows, filled, queries.contexts[queries.window[rows[:1] if shared else filled]]


def _visible_only(query: Query, context: Float32[np.ndarray, "rows keys width"]) -> tuple[Query, np.ndarray]:
    """Leaves out most keys that none of the positions sees. In a row of short documents that is nearly all of them."""
    assert query.reranker
    mixes, visible, _ = query.reranker
    first, last = np.flatnonzero(visible.any((0, 1)))[[0, -1]]
    size = min(-(-(last + 1 - first) // _KEY_STEP) * _KEY_STEP, context.shape[1])
    keys = slice(start := min(first, context.shape[1] - size), start + size)
    reranker = query.reranker._replace(mixes=mixes[..., keys], visible=visible[..., keys])
    return query._replace(reranker=reranker), context[:, keys]


def scoring_head(heads: Container[str]) -> str:
    return "rank" if "rank" in heads else "mean"


def _read(network: Network, inputs: Inputs, keep: tuple[str, ...]) -> tuple[dict[str, Any], Array, Array | None]:
    """The compiler drops the work on whatever is not kept."""
    outputs, _ = network(inputs)
    named = outputs.heads | outputs._asdict() | {"query": outputs.heads[scoring_head(outputs.heads)]}
    context = outputs.context.vectors if "query" in keep else None
    return {name: named[name] for name in ("predictions", *keep)}, outputs.routing.usage, context


def _candidates(network: Network, vectors: Array) -> Any:
    return network.heads[scoring_head(network.heads)].candidates(network.normaliser(vectors))


def _score(network: Network, *arguments: Any) -> Array:
    return network.heads[scoring_head(network.heads)].score(*arguments)


def _sample(
    network: Network, condition: Any, seeds: Array, temperature: Array, guidance: Array | None, drafts: int
) -> tuple[Array, Array]:
    shape = len(jax.tree.leaves(condition)[0]), drafts, network.concept.in_features
    noise = temperature * jax.random.normal(prng.key(*seeds), shape)
    samples = network.normaliser.undo(network.heads["sample"].sample(condition, noise, guidance))
    return network.normaliser.stretch(samples), samples


def _fill_rows(windows: Iterator[Window], length: int) -> list[list[Window]]:
    layout: list[list[Window]] = []
    room = 0
    for window in windows:
        if window.length > room:
            layout.append([])
            room = length
        layout[-1].append(window)
        room -= window.length
    return layout
