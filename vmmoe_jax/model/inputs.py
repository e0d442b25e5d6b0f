"""What the model reads and learns from: windows of documents, packed side by side into rows of one length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from data_prep.document import Role

NO_DOMAIN = -1
WITH_ENDING = (3, 4, 5, 6, 8, 10, 12, 16, 24)  # the lengths of such windows: an ending farther off says little


class Inputs(NamedTuple):
    vectors: Float[Array, "rows length vector_width"]
    real: Bool[Array, "rows length"]  # False at padding
    sequence_id: Int[Array, "rows length"]  # one number per window; 0 is padding
    position: Int[Array, "rows length"]  # restarts in each window
    role: Int[Array, "rows length"]
    domain: Int[Array, "rows length"]
    remaining: Int[Array, "rows length"]  # concepts between this one and its window's given ending; 0 with none


class Batch(NamedTuple):
    """Vectors are in the encoder's space."""

    inputs: Inputs
    targets: Float[Array, "rows length vector_width"]  # each position's next concept
    loss_mask: Bool[Array, "rows length"]  # False at padding, and at a given ending, which has no target
    target_hash: UInt32[Array, "rows length"]  # of its text: a repeat of the target must not count as a negative
    is_last: Bool[Array, "rows length"]  # the target ends its document
    pool: Int[Array, " rows"]  # the negatives that are of the row's domain
    negatives: Float[Array, "pools negatives vector_width"]  # the same on every host
    negative_hash: UInt32[Array, "pools negatives"]

    @property
    def longest_window(self) -> Int[Array, ""]:
        return self.inputs.position.max() + 1


class Window(NamedTuple):
    start: int  # an index into the concepts that `pack` is given
    length: int
    domain: int = NO_DOMAIN
    ending: bool = False  # its last target moves to the front, as a given ending


def pack(
    layout: Sequence[Sequence[Window]], vectors: np.ndarray, roles: np.ndarray, *, length: int
) -> tuple[Inputs, Int[np.ndarray, "rows length"]]:
    """Lays out each row's windows. Also gives each position's index into `vectors`; padding repeats the first."""
    index, sequence_id, position, domain, remaining = np.zeros((5, len(layout), length), np.int32)
    is_ending = np.zeros(index.shape, bool)
    for row, windows in enumerate(layout):
        end = 0
        for number, window in enumerate(windows, start=1):
            span, count = (row, slice(end, end + window.length)), np.arange(window.length)
            index[span], position[span] = window.start + count - window.ending, count
            sequence_id[span], domain[span] = number, window.domain
            if window.ending:
                index[row, end], is_ending[row, end] = window.start + window.length, True
                remaining[span] = -count % window.length
            end += window.length
    role = np.where(is_ending, Role.ENDING, roles[index]).astype(np.int32)
    return Inputs._make([vectors[index], sequence_id > 0, sequence_id, position, role, domain, remaining]), index


def labelled(
    inputs: Inputs, index: np.ndarray, vectors: np.ndarray, hashes: np.ndarray, is_last: np.ndarray
) -> tuple[Inputs | np.ndarray, ...]:
    """A `Batch` up to its `is_last`, from what `pack` gave and the facts of the concepts that it was given."""
    loss_mask = np.asarray(inputs.real & (inputs.role != Role.ENDING))
    following = index + loss_mask
    return inputs, vectors[following], loss_mask, hashes[following], is_last[following]
