"""Vectors from any tool's `.npy` file, provided that they could be of the space."""

from pathlib import Path
from tokenize import TokenError

import numpy as np
from jaxtyping import Float32

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.space import Space
from vmmoe_jax import metrics

MAX_VECTORS = 1_000_000
UNUSED = 1e-3  # of an average direction's energy
LEANING = 0.2  # a mean shorter than this, beside the typical vector, has too little direction to test by


def read_vectors(path: Path, space: Space) -> Float32[np.ndarray, "n width"]:
    try:
        stored = np.atleast_2d(np.lib.format.open_memmap(path, mode="r"))  # mapping cannot unpickle
    except (ValueError, OverflowError, TokenError) as error:
        raise UserError(f"{path} is not a whole .npy file of numbers, as numpy.save writes ({error})") from error
    if len(stored) > MAX_VECTORS:
        raise UserError(f"{path} holds {len(stored):,} vectors, and the limit is {MAX_VECTORS:,}: split it")
    try:
        with np.errstate(over="ignore"):  # too large for float32 is refused as infinite
            vectors = np.array(space.checked(stored))
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    if not (filled := vectors.any(axis=1)).all():
        raise UserError(f"{path}: row {filled.argmin()} is all zeros, which stands for no text")
    return vectors


def require_raw(
    vectors: Float32[np.ndarray, "n width"], centre: Float32[np.ndarray, " width"], *, ours: str, theirs: str
) -> None:
    """Tells GTR's finished output, which is another space, from raw means that were only scaled to length one.

    `centre` is the raw space's mean, as a share of its typical length. Raw vectors lean toward it, and after the Dense
    layer they do not.
    """
    expected = centre @ centre
    unit_length = np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=2e-3)
    if unit_length and expected > LEANING**2 and (vectors @ centre).mean() < expected / 3:
        raise UserError(
            f"{ours} is not in the space of {theirs}, which is not normalised: its vectors have length 1 and point "
            "elsewhere, as sentence-transformers' own GTR output does. Encode the texts with model.encode"
        )


def require_plausible(vectors: Float32[np.ndarray, "n width"], dataset: Dataset, *, ours: str) -> None:
    """Catches another encoder's vectors of the same width, where the data set can tell.

    A final layer norm leaves a few directions that an encoder never uses, whatever the text, while a stranger's vectors
    use them like any other. Many unused directions only mean a narrow corpus, and prove nothing.
    """
    statistics, width = dataset.statistics, dataset.space.width
    energy, directions = np.linalg.eigh(statistics.covariance + np.outer(statistics.mean, statistics.mean))
    unused = directions[:, energy < UNUSED * energy.mean()]
    if dataset.concepts < 10 * width or not 0 < unused.shape[1] <= width / 16:
        return
    if width * ((metrics.unit(vectors) @ unused) ** 2).mean() > 0.5:  # about 1 for a stranger
        raise UserError(
            f"{ours} is not in the space of {dataset.path}: "
            f"its vectors point where those of {dataset.space.encoder} never do"
        )
