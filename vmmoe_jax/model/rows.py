"""The model's input: windows packed side by side into rows of one length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from data_prep.document import Role

NO_DOMAIN = -1
WITH_ENDING = (3, 4, 5, 6, 8, 10, 12, 16, 24)  # the lengths of such windows: an ending farther off says little


class Rows(NamedTuple):
    vectors: Float[Array, "rows length vector_width"]
    sequence_id: Int[Array, "rows length"]  # one number per window; 0 is padding
    position: Int[Array, "rows length"]  # restarts in each window
    role: Int[Array, "rows length"]
    domain: Int[Array, "rows length"]
    remaining: Int[Array, "rows length"]  # concepts between this one and its window's given ending; 0 with none

    @property
    def real(self) -> Bool[Array, "rows length"]:
        return self.sequence_id > 0

    @property
    def predicting(self) -> Bool[Array, "rows length"]:
        """The cells that have a target. What follows a given ending is not asked."""
        return self.real & (self.role != Role.ENDING)


class Window(NamedTuple):
    start: int  # an index into the concepts that `pack` is given
    length: int
    domain: int = NO_DOMAIN
    ending: bool = False  # its last target moves to the front, as a given ending


def pack(
    layout: Sequence[Sequence[Window]], vectors: np.ndarray, roles: np.ndarray, *, length: int
) -> tuple[Rows, Int[np.ndarray, "rows length"]]:
    """Lays out each row's windows. Also gives every cell's index into `vectors`; padding repeats the first concept."""
    index, sequence_id, position, domain, remaining = np.zeros((5, len(layout), length), np.int32)
    is_ending = np.zeros(index.shape, bool)
    for row, windows in enumerate(layout):
        end = 0
        for number, window in enumerate(windows, start=1):
            cells, count = (row, slice(end, end + window.length)), np.arange(window.length)
            index[cells], position[cells] = window.start + count - window.ending, count
            sequence_id[cells], domain[cells] = number, window.domain
            if window.ending:
                index[row, end], is_ending[row, end] = window.start + window.length, True
                remaining[cells] = -count % window.length
            end += window.length
    role = np.where(is_ending, Role.ENDING, roles[index]).astype(np.int32)
    return Rows._make([vectors[index], sequence_id, position, role, domain, remaining]), index
