"""What the model reads and learns from: windows of documents, packed side by side into rows of one length."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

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
    negatives: Float[Array, "pools negatives vector_width"]  # each host gives a part of every pool
    negative_hash: UInt32[Array, "pools negatives"]

    @property
    def longest_window(self) -> Int[Array, ""]:
        return self.inputs.position.max() + 1


class Window(NamedTuple):
    start: int  # an index into the concepts that `pack` is given
    length: int
    domain: int = NO_DOMAIN
    ending: bool = False  # its last target moves to the front, as a given ending


class Column(Protocol):
    """A fact of each concept: an array, or anything that is indexed like one."""

    def __getitem__(self, index: Int[np.ndarray, "rows length"], /) -> np.ndarray: ...


def pack(
    layout: Sequence[Sequence[Window]], vectors: Column, roles: Column, *, length: int
) -> tuple[Inputs, Int[np.ndarray, "rows length"]]:
    """Lays out each row's windows. Also gives each position's index into `vectors`; padding repeats the first."""
    windows = [(number, *window) for row in layout for number, window in enumerate(row, start=1)]
    table = np.array(windows, np.int32).reshape(-1, 1 + len(Window._fields)).T
    real = np.arange(length) < np.array([sum(window.length for window in row) for row in layout])[:, None]
    spread, lengths = np.zeros((len(table) + 1, *real.shape), np.int32), table[2]
    for field, values in zip(spread, [*table, lengths.cumsum() - lengths], strict=True):
        field[real] = values.repeat(lengths)
    sequence_id, start, size, domain, has_ending, first = spread
    position = (real.cumsum(dtype=np.int32).reshape(real.shape) - 1 - first) * real
    is_ending = (has_ending > 0) & (position == 0)
    index = start + np.where(is_ending, size, position - has_ending)
    remaining = (size - position) * (has_ending & ~is_ending)
    role = np.where(is_ending, Role.ENDING, roles[index]).astype(np.int32)
    return Inputs._make([vectors[index], real, sequence_id, position, role, domain, remaining]), index


def labelled(
    inputs: Inputs, index: np.ndarray, vectors: Column, hashes: Column, is_last: Column
) -> tuple[Inputs | np.ndarray, ...]:
    """A `Batch` up to its `is_last`, from what `pack` gave and the facts of the concepts that it was given."""
    loss_mask = np.asarray(inputs.real & (inputs.role != Role.ENDING))
    following = index + loss_mask
    return inputs, vectors[following], loss_mask, hashes[following].astype(np.uint32), is_last[following]
