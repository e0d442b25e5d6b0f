"""A trained network on one device, reading documents of any length. NumPy in, NumPy out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Float32, Int

from vmmoe_jax.kernels.placement import Placement
from vmmoe_jax.model.blueprint import Weights
from vmmoe_jax.model.network import Network, Query
from vmmoe_jax.model.rows import NO_DOMAIN, Window, pack
from vmmoe_jax.model.trained import Trained

_CELLS_A_CALL = 2048
_QUERIES_A_CALL = 64
_SCORES_A_CALL = 2**25


@dataclass(frozen=True)
class Queries:
    """All that scoring needs to know of some positions. Indexing picks positions."""

    query: Query  # a position to a row, with a length of one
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
    details: dict[str, Any]  # what `read` was asked to keep of the network's outputs

    @property
    def queries(self) -> Queries:
        """For a `Scorer`."""
        return self.details["query"]


class Predictor:
    def __init__(self, trained: Trained) -> None:
        self.window, self.stride = trained.longest_window, max(trained.longest_window // 2, 1)
        self.blueprint = trained.blueprint(Placement.on_one_device())
        self.weights: Weights = trained.read_weights(self.blueprint)
        self._programs: dict[Callable[..., Any], Callable[..., Any]] = {}

    def run(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """`function(network, *arguments)`, compiled when first met with `jax.jit`'s `options`."""
        if function not in self._programs:
            build = self.blueprint.build
            self._programs[function] = jax.jit(lambda weights, *rest: function(build(weights), *rest), **options)
        return self._programs[function](self.weights, *arguments)

    def read(
        self,
        documents: Sequence[np.ndarray],
        roles: np.ndarray,
        *,
        domain: int = NO_DOMAIN,
        keep: Sequence[str] = ("query",),
    ) -> Reading:
        config, vectors = self.blueprint.config, np.concatenate(documents, dtype=np.float32)
        sizes = [len(document) for document in documents]
        owner = np.repeat(np.arange(len(sizes)), sizes)
        usage, kept = np.zeros((len(sizes), config.layers, config.experts), np.float32), None

        length = bucket(min(max(sizes), self.window))
        layout = _fill_rows(self._windows(sizes, domain), length)
        rows_a_call = min(bucket(len(layout), least=1), max(_CELLS_A_CALL // length, 1))
        layout += [[]] * (-len(layout) % rows_a_call)
        done, contexts, window = -1, [], np.empty(len(vectors), int)
        for first in range(0, len(layout), rows_a_call):
            rows, index = pack(layout[first : first + rows_a_call], vectors, roles, length=length)
            outputs = self.run(Network.__call__, rows)
            wanted = jax.device_get({name: getattr(outputs, name) for name in ("predictions", *keep)})
            kept = kept or jax.tree.map(lambda part: np.empty((len(vectors), *part.shape[2:]), part.dtype), wanted)
            # Windows overlap. A concept is taken from the first that holds it, where it has the most context.
            concepts, firsts = np.unique(np.where(rows.real & (index > done), index, -1), return_index=True)
            concepts, cells = concepts[concepts >= 0], np.unravel_index(firsts[concepts >= 0], index.shape)
            for whole, part in zip(jax.tree.leaves(kept), jax.tree.leaves(wanted), strict=True):
                whole[concepts] = part[cells]
            np.add.at(usage, owner[concepts], np.asarray(outputs.routing.usage)[cells])
            done, window[concepts] = concepts[-1], first + cells[0]
            contexts += [np.asarray(outputs.context)] if "query" in keep else []
        assert kept
        if contexts:
            kept["query"] = Queries(
                jax.tree.map(lambda part: part[:, None], kept["query"]), window, np.concatenate(contexts)
            )
        return Reading(kept.pop("predictions"), usage, kept)

    def scorer(self, candidates: Float[np.ndarray, "candidates width"]) -> Scorer:
        count, size = len(candidates), bucket(len(candidates))
        prepared = self.run(_candidates, padded(candidates.astype(np.float32), size))
        real = jax.device_put(np.arange(size) < count)

        def score(queries: Queries) -> np.ndarray:
            scores = np.empty((len(queries.window), count), np.float32)
            block = min(bucket(len(scores), least=1), _QUERIES_A_CALL, max(_SCORES_A_CALL // size, 1))
            for first in range(0, len(scores), block):
                part, out = queries[first : first + block], scores[first : first + block]
                query, window = jax.tree.map(lambda array: padded(array, block), (part.query, part.window))
                out[:] = np.asarray(self.run(Network.score, query, part.contexts[window], prepared, real))[
                    : len(out), 0, :count
                ]
            return scores

        return score

    def _windows(self, sizes: Sequence[int], domain: int) -> Iterator[Window]:
        """A long document is read through a window that slides by half its length."""
        start = 0
        for size in sizes:
            for offset in range(0, max(size - self.window + self.stride, 1), self.stride):
                yield Window(start + offset, min(self.window, size - offset), domain)
            start += size


def bucket(size: int, *, least: int = 32) -> int:
    """The next power of two, so that few shapes are ever compiled."""
    return max(1 << (size - 1).bit_length(), least)


def padded(array: np.ndarray | jax.Array, size: int) -> np.ndarray:
    return np.pad(array, [(0, size - len(array)), *[(0, 0)] * (array.ndim - 1)])


def _candidates(network: Network, vectors: jax.Array) -> Any:
    return network.candidates(network.normaliser(vectors))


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
