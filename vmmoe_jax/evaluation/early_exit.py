"""Ranking by an inner product that leaves a position as soon as its target has fallen out of the top few.

Candidates are in the order of their hashes, which is random. So a target of rank `r` meets the `depth`th candidate that
beats it, on average, `depth / r` of the way through them. That place gives an unbiased estimate of `1 / r`.
"""

import numpy as np
from jaxtyping import Float, Float32, Int, UInt8

from vmmoe_jax.evaluation.ranking import blocks
from vmmoe_jax.inference.products import products_with, rough_type

COLUMNS, ROWS = 2048, 1024  # of one product
_ROW_STEP = 64  # rows are padded to a multiple of it, so that few shapes are compiled
_ROUNDING = 2e-6  # of a query's length. A target's own score is summed in another order, and must still tie


class EarlyExitRanker:
    def __init__(self, keys: Float32[np.ndarray, "candidates width"]) -> None:
        """The `keys` are of unit length."""
        self._keys = keys = keys.astype(rough_type(keys))
        self._columns = min(COLUMNS, -(-len(keys) // 8) * 8)
        whole = np.pad(keys, ((0, -len(keys) % self._columns), (0, 0)))
        self._parts = [products_with(whole[columns]) for columns in blocks(len(whole), self._columns)]

    def reciprocal_ranks(
        self,
        queries: Float32[np.ndarray, "n width"],
        targets: Int[np.ndarray, " n"],
        negatives: UInt8[np.ndarray, "n bytes"],
        depth: int,
    ) -> tuple[Float[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """Those, and the ranks. Beyond `depth` the first is an estimate, and the second a lower bound.

        `negatives` has a packed bit for each candidate.
        """
        queries, to_beat = queries.astype(self._keys.dtype), np.empty((len(queries), 1), np.float32)
        for block in blocks(len(queries)):
            query, key = queries[block].astype(np.float32), self._keys[targets[block]].astype(np.float32)
            to_beat[block, 0] = np.vecdot(query, key) - _ROUNDING * np.sqrt(np.vecdot(query, query))

        ahead, estimates, size = np.zeros(len(queries), int), np.zeros(len(queries)), self._columns // 8
        for number, part in enumerate(self._parts):
            left, own = np.flatnonzero(ahead < depth), negatives[:, number * size : (number + 1) * size]
            for rows in (left[block] for block in blocks(len(left), ROWS)):
                scores = part(queries[np.pad(rows, (0, -len(rows) % _ROW_STEP))])[: len(rows)]
                beaten = np.packbits(scores >= to_beat[rows], axis=1)[:, : own.shape[1]] & own[rows]
                counts, before = np.bitwise_count(beaten), ahead[rows]
                ahead[rows] += counts.sum(1, dtype=np.uint16)
                out = ahead[rows] >= depth
                byte = (counts[out].cumsum(1, dtype=np.uint16) >= depth - before[out, None]).argmax(1)
                estimates[rows[out]] = (8 * (number * size + byte) + 4.5) / (len(self._keys) * depth)
        return np.where(ahead < depth, 1 / (1 + ahead), estimates), 1 + ahead
