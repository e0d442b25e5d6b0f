"""What `vmmoe_jax.load` returns."""

from collections.abc import Generator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float32
from numpy.typing import ArrayLike

from data_prep.dataset import Dataset
from data_prep.document import Role
from data_prep.errors import UserError, needs_extra
from data_prep.space import Encoder
from vmmoe_jax.infer.bank import Bank, DatasetBank
from vmmoe_jax.infer.bundle import Bundle
from vmmoe_jax.infer.decoding import DecodeOptions, Decoder, open_decoder
from vmmoe_jax.infer.encoding import encoder_for
from vmmoe_jax.infer.following import Concepts, Forecast, follow
from vmmoe_jax.infer.generation import Continuation, Lines, Quantiser, continuation, unsaid_neighbours
from vmmoe_jax.infer.options import Sampling
from vmmoe_jax.infer.predictor import Predictor, Reading, Scorer
from vmmoe_jax.infer.sampling import draw_many
from vmmoe_jax.infer.stored import TYPICAL_NORM, stored_model
from vmmoe_jax.model.rows import NO_DOMAIN
from vmmoe_jax.model.sampler import Condition
from vmmoe_jax.train.run import Run

Vectors = Float32[np.ndarray, "n width"]

MAX_STEPS = 1_000_000


class Model:
    """A trained VMMoE. NumPy in, NumPy out; the domain is optional everywhere."""

    def __init__(self, stored: Bundle | Run, *, data: str | Path | None, encoder: str | Path | None) -> None:
        trained = stored.trained()
        self.config, self.space, self.domains, self.step = trained.config, trained.space, trained.domains, trained.step
        self._stored, self._encoder_location = stored, None if encoder is None else str(encoder)
        self._dataset = None if data is None else Dataset(Path(data))
        if self._dataset:
            self.space.require_same(self._dataset.space, ours="the model", theirs=f"the data set {data}")
        self._predictor = Predictor(trained)
        self._decoders: dict[str, tuple[DecodeOptions, Decoder]] = {}

    @classmethod
    def open(cls, path: Path, *, data: str | Path | None = None, encoder: str | Path | None = None) -> "Model":
        return cls(stored_model(path), data=data, encoder=encoder)

    def split(self, text: str) -> list[str]:
        """Any amount of text as concepts, the way `prepare` makes them."""
        with needs_extra("prep"):
            from data_prep.concepts import split_text
        return split_text(text, self.encoder)

    def encode(self, texts: Sequence[str]) -> Vectors:
        """One row per string. A string over the encoder's budget is an error: `split` it first."""
        if isinstance(texts, str):
            raise UserError("encode takes a list of concepts, not one string: use model.encode(model.split(text))")
        return self.encoder.encode(list(texts))

    def predict(self, x: ArrayLike, *, domain: str | None = None, roles: Sequence[Role] | None = None) -> Vectors:
        """Row `t` is the guess at concept `t + 1`, at the space's typical norm."""
        return self._read_one(x, domain, roles, keep=()).predictions

    def score(
        self, x: ArrayLike, candidates: ArrayLike, *, domain: str | None = None, roles: Sequence[Role] | None = None
    ) -> Float32[np.ndarray, "n c"]:
        """Row `t` ranks each candidate as concept `t + 1`. Higher is likelier."""
        return self.scorer(self.space.checked(candidates))(self._read_one(x, domain, roles, keep=("query",)).queries)

    def sample(
        self, x: ArrayLike, count: int = 1, *, domain: str | None = None, seed: int = 0, **options: float
    ) -> Float32[np.ndarray, "n count width"]:
        """Row `t` holds independent draws of concept `t + 1`. The options are `temperature` and `guidance`."""
        reading = self._read_one(x, domain, None, keep=("condition",))
        return self.draws(reading.details["condition"], Sampling(drafts=count, seed=seed, **options))

    def generate(
        self,
        x: ArrayLike,
        steps: int = 8,
        *,
        ending: ArrayLike | None = None,
        seed: int = 0,
        may_stop: bool = True,
        domain: str | None = None,
        raw: bool = False,
        **options: Any,
    ) -> Vectors:
        """The next `steps` concepts, or those between `x` and `ending`. Fewer if the document or the bank ends.

        With a bank they are real concepts, none repeated, unless `raw`. The options are `Sampling`'s fields.
        A batch of openings of one length, `[rows, n, width]`, gives `[rows, steps, width]`.
        """
        given = np.asarray(x)
        batched = given.ndim == 3 and len(given) > 0
        openings = np.stack([self.space.checked(opening) for opening in (given if batched else [given])])
        quantise = None if raw or self.bank is None else unsaid_neighbours(self.bank)
        sampling = Sampling(seed=seed, **options)
        made = self.continuation(
            openings, steps, sampling, quantise, ending=ending, may_stop=may_stop and not batched, domain=domain
        )
        generated = np.concatenate([openings[:, :0], *(concepts[:, None] for concepts in made)], axis=1)
        if generated.shape[1] < steps and (not may_stop or ending is not None):
            raise UserError(f"the bank has nothing new to say after {generated.shape[1]} of {steps} steps")
        return generated if batched else generated[0]

    def decode(self, vectors: ArrayLike, decoder: str | Path = "nearest", **options: int) -> list[str]:
        """A text for each row, from `nearest`, `jxm`, `ielab` or a folder. The options are `DecodeOptions`' fields."""
        name, wanted = str(decoder), DecodeOptions(**options)
        if name not in self._decoders or self._decoders[name][0] != wanted:  # one of each, as it may hold gigabytes
            opened = open_decoder(
                name,
                space=self.space,
                typical_norm=float(self._predictor.weights[TYPICAL_NORM]),
                encoder=lambda: self.encoder,
                bank=self.require_bank,
                options=wanted,
            )
            self._decoders[name] = wanted, opened
        return self._decoders[name][1].decode(np.asarray(vectors)) if np.size(vectors) else []

    def read(
        self,
        documents: Sequence[np.ndarray],
        *,
        domain: str | None = None,
        roles: Sequence[np.ndarray] | None = None,
        keep: Sequence[str] = ("query",),
    ) -> Reading:
        """Many documents at once. `keep` names the network's `Outputs` that are wanted beside the predictions."""
        joined = np.zeros(sum(map(len, documents)), np.uint8) if roles is None else np.concatenate(roles)
        return self._predictor.read(documents, joined, domain=self._tag(domain), keep=keep)

    def scorer(self, candidates: np.ndarray) -> Scorer:
        """Prepares the candidates once, for any number of a `Reading`'s queries."""
        return self._predictor.scorer(candidates)

    def draws(self, condition: Condition, sampling: Sampling) -> Float32[np.ndarray, "n drafts width"]:
        """For some of a `Reading`'s conditions."""
        if not self.config.sample_head:
            raise UserError(
                "this model has no sample head: train one, or add one with --init, with model.sample_head=true"
            )
        return draw_many(self._predictor, condition, sampling)

    def follow(
        self, openings: Lines, steps: int, *, ending: ArrayLike | None = None, domain: str | None = None
    ) -> Generator[Forecast, Concepts, None]:
        endings = self._endings(ending, len(openings))
        return follow(self._predictor, openings, steps=steps, domain=self._tag(domain), endings=endings)

    def continuation(
        self,
        openings: Lines,
        steps: int,
        sampling: Sampling,
        quantise: Quantiser | None = None,
        *,
        ending: ArrayLike | None = None,
        may_stop: bool = False,
        domain: str | None = None,
    ) -> Continuation:
        """`generate` step by step, through any quantiser."""
        if not 0 <= steps <= MAX_STEPS:
            raise UserError(f"steps is a number from 0 to {MAX_STEPS:,}, not {steps}")
        return continuation(
            self._predictor,
            openings,
            steps=steps,
            domain=self._tag(domain),
            sampling=sampling,
            quantise=quantise,
            endings=self._endings(ending, len(openings)),
            may_stop=may_stop,
        )

    @cached_property
    def encoder(self) -> Encoder:
        return encoder_for(self.space, self._encoder_location)

    @cached_property
    def bank(self) -> Bank | None:
        """The data set given to `load`, or else a bundle's own bank, or a run's own data set."""
        if self._dataset:
            return DatasetBank(self._dataset)
        if isinstance(self._stored, Bundle):
            return self._stored.bank()
        return DatasetBank(self._stored.dataset()) if self._stored.data.exists() else None

    def require_bank(self) -> Bank:
        if self.bank is None:
            raise UserError(
                f"{self._stored.folder} holds no text for the nearest decoder to retrieve: "
                "name a data set with --data (data= in Python), or export with --bank N"
            )
        return self.bank

    def _read_one(self, x: ArrayLike, domain: str | None, roles: Sequence[Role] | None, keep: Sequence[str]) -> Reading:
        vectors = self.space.checked(x)
        if roles is not None and (len(roles) != len(vectors) or not set(roles) <= set(Role)):
            raise UserError(f"roles needs a data_prep.document.Role for each of the {len(vectors)} concepts")
        return self.read([vectors], domain=domain, roles=None if roles is None else [np.array(roles)], keep=keep)

    def _endings(self, ending: ArrayLike | None, rows: int) -> Concepts | None:
        if ending is None:
            return None
        if not self.config.endings:
            raise UserError("this model was not trained to reach an ending: that takes model.endings=true")
        endings = self.space.checked(np.atleast_2d(ending))
        if len(endings) != rows:
            raise UserError(f"an ending is one concept for each opening: {rows} wanted, and {len(endings)} given")
        return endings

    def _tag(self, domain: str | None) -> int:
        if domain is not None and domain not in self.domains:
            raise UserError(f"unknown domain '{domain}': the model knows {', '.join(self.domains)}")
        return NO_DOMAIN if domain is None else self.domains.index(domain)
