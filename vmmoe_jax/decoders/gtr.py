"""Decoding GTR's raw vectors with vec2text's published checkpoints: a first guess, then rounds of correction."""

import logging
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
from jaxtyping import Float, Float32

from data_prep.errors import UserError
from data_prep.space import Encoder, Space
from vmmoe_jax.decoders.checkpoints import Checkpoint
from vmmoe_jax.decoders.networks import (
    CorrectorEncoderModel,
    InversionModel,
    Rows,
    first_guess,
    in_batches,
    norms,
    vec2text,
)
from vmmoe_jax.decoders.options import DecodeOptions, Pair

log = logging.getLogger(__name__)

_WIDTH = 768  # fixed in vec2text's corrector
_PROBE = "The dog saw a bird by the river."
_PROBE_ERROR = 0.05  # as a share of the vector's length: room for an encoder that runs in bfloat16
_SHORTEST, _LONGEST = 0.6, 3.0  # times the typical norm. A mean over few tokens is long, but none is very short
_UNIT_ERROR = 2e-4  # what float16 does to a unit vector's length
MAX_LENGTH = 128  # of a guess, as in `vec2text.invert_embeddings`


class GtrDecoder:
    def __init__(
        self, pair: Pair, *, space: Space, typical_norm: float, encoder: Callable[[], Encoder], options: DecodeOptions
    ) -> None:
        self._space, self._typical_norm, self._options = space, typical_norm, options
        if (space.width, space.pooling, space.dense, space.normalized) != (_WIDTH, "mean", False, False):
            raise UserError(
                f"{pair.inverter} decodes the raw {_WIDTH}-wide space of GTR-T5, not the space of {space.encoder}: "
                "`vmmoe train-decoder` makes a decoder for that"
            )
        inverter = Checkpoint.open(pair.inverter)
        corrector = Checkpoint.open(pair.corrector) if options.rounds else None
        if corrector and corrector.embedder != inverter.embedder:
            raise UserError(
                f"{inverter.name} and {corrector.name} do not belong together: "
                f"one reads {inverter.embedder} vectors, the other {corrector.embedder}"
            )
        if space.max_tokens > inverter.max_tokens:
            raise UserError(
                f"{inverter.name} was trained on texts of up to {inverter.max_tokens} tokens, and these vectors stand "
                f"for up to {space.max_tokens}: prepare the data with that budget, or use `vmmoe train-decoder`"
            )
        self._inverter = inverter.inverter()
        self._require_same_vectors(encoder(), inverter.name)
        self._corrector = Corrector(self._inverter, corrector.corrector()) if corrector else None

    def decode(self, vectors: Float[np.ndarray, "n width"]) -> list[str]:
        restored = restore_scale(self._space.checked(vectors), self._typical_norm)
        texts_a_vector = self._options.beam ** (2 if self._corrector else 1)
        return in_batches(self._invert, restored, self._options.batch_size // texts_a_vector)

    def _invert(self, raw: Rows) -> list[str]:
        vectors, options = self._inverter.embedder.convert(raw), self._options
        if self._corrector is None:
            return first_guess(self._inverter, vectors, beam=options.beam, max_length=MAX_LENGTH)
        return self._corrector.invert(vectors, rounds=options.rounds, beam=options.beam)

    @torch.inference_mode()
    def _require_same_vectors(self, encoder: Encoder, name: str) -> None:
        """Names can agree where weights do not, and the only other sign of that would be gibberish."""
        tokens = self._inverter.tokenizer([_PROBE], return_tensors="pt").to(self._inverter.device)
        theirs = self._inverter.embedder.mean(tokens.input_ids, tokens.attention_mask).cpu().numpy()
        ours = encoder.encode([_PROBE])
        if ours.shape != theirs.shape or not np.linalg.norm(ours - theirs) <= _PROBE_ERROR * np.linalg.norm(theirs):
            raise UserError(
                f"{name} is for another space: its own encoder and {self._space.encoder} "
                "give different vectors for the same sentence"
            )


def restore_scale(vectors: Float32[np.ndarray, "n width"], typical_norm: float) -> Float32[np.ndarray, "n width"]:
    """A real vector's length is part of its meaning, and is kept. One that no text would have becomes the typical."""
    lengths = norms(vectors)
    lost = (abs(lengths - 1) < _UNIT_ERROR) | (lengths < _SHORTEST * typical_norm) | (lengths > _LONGEST * typical_norm)
    if lost.any():
        log.info("Restoring %d of %d vectors to the typical length, %.3g", lost.sum(), len(lost), typical_norm)
    return (vectors * np.where(lost, typical_norm / lengths, 1)).astype(np.float32)


class Corrector(vec2text.Corrector):
    """vec2text's, less its `Trainer`, which downloads scripts, reseeds every generator and makes a folder."""

    def __init__(self, inverter: InversionModel, corrector: CorrectorEncoderModel) -> None:
        self.model = corrector
        self.inversion_trainer = SimpleNamespace(model=inverter, call_embedding_model=inverter.call_embedding_model)
        self.tokenizer = self.embedder_tokenizer = inverter.tokenizer
        self.args = SimpleNamespace(device=inverter.device)
        self.gen_kwargs = {"do_sample": False, "num_beams": 1}

    def invert(self, vectors: Rows, *, rounds: int, beam: int) -> list[str]:
        if beam > 1:
            return vec2text.invert_embeddings(vectors, self, num_steps=rounds, sequence_beam_width=beam)
        return self._invert_greedily(vectors, rounds)

    def _invert_greedily(self, vectors: Rows, rounds: int) -> list[str]:
        """The same texts as `invert_embeddings`. A guess that one round leaves alone is final, so it drops out."""
        pad, search = self.tokenizer.pad_token_id, self.gen_kwargs | {"max_length": MAX_LENGTH}
        first_search = search | {"max_length": self.model.config.max_seq_length}
        guesses = self.inversion_trainer.model.generate({"frozen_embeddings": vectors}, first_search)
        texts, rows = np.empty(len(vectors), object), np.arange(len(vectors))
        for _ in range(rounds):
            inputs = {
                "frozen_embeddings": vectors[rows],
                "hypothesis_input_ids": guesses,
                "hypothesis_attention_mask": guesses != pad,
                "hypothesis_embedding": self.embed_generated_hypothesis(guesses),
            }
            corrected = self.model.generate(inputs, search)
            texts[rows] = self.tokenizer.batch_decode(corrected, skip_special_tokens=True)
            before, after = torch.nn.utils.rnn.pad_sequence([guesses.T, corrected.T], True, pad)
            changed = (before != after).any(dim=0)
            guesses, rows = corrected[changed], rows[changed.cpu().numpy()]
            if not len(rows):
                break
        return texts.tolist()
