"""Quantising through a decoder: a draft is written out, and the model reads back the text as encoded."""

from collections.abc import Callable, Sequence

import numpy as np

from data_prep.space import Encoder
from vmmoe_jax.infer.following import Concepts
from vmmoe_jax.infer.generation import Lines
from vmmoe_jax.metrics import unit

_STRAYS = 4
_SPREADS = (0.0, 0.5, 1.0, 2.0)  # how far from the drafts to look, in their lengths: farther while all are repeats
_REPEAT = 0.9  # a cosine at which a text only rewords what was said


class Writer:
    """A `Quantiser` for one document. It offers only texts that are new, and remembers them."""

    def __init__(self, encoder: Encoder, decode: Callable[[np.ndarray], list[str]], *, seed: int) -> None:
        self.encoder, self.decode, self.rng = encoder, decode, np.random.default_rng(seed)
        self._texts: dict[bytes, str] = {}

    def __call__(self, drafts: Lines, held: Sequence[Concepts]) -> list[np.ndarray]:
        said, lone = unit(np.concatenate(held)), drafts.shape[1] == 1
        near = np.repeat(drafts[0], _STRAYS if lone else 1, axis=0)
        for spread in _SPREADS[lone:]:  # a lone draft leaves the rank head no choice unless it strays
            strays = spread * self.rng.uniform(size=(len(near), 1)) * unit(self.rng.normal(size=near.shape))
            texts = self._usable(self.decode(unit(unit(near) + strays) * np.linalg.norm(near[0])))
            vectors = self.encoder.encode(texts)
            if len(fresh := vectors[(unit(vectors) @ said.T).max(axis=1) < _REPEAT]):
                break
        self._texts = dict(zip(map(np.ndarray.tobytes, vectors), texts, strict=True))
        return [fresh]

    def text_of(self, concept: np.ndarray) -> str:
        """For one of the last step's offers."""
        return self._texts[concept.tobytes()]

    def _usable(self, texts: list[str]) -> list[str]:
        """A decoder may say nothing, or run on past the encoder's budget."""
        fits = self.encoder.count_tokens(texts) <= self.encoder.space.max_tokens
        return [text.strip() for text, short in zip(texts, fits, strict=True) if short and text.strip()]
