"""What `vmmoe_jax.load` returns."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float32
from numpy.typing import ArrayLike

from data_prep.dataset import Dataset
from data_prep.document import Role
from data_prep.errors import UserError, needs_extra
from data_prep.files import local_path
from data_prep.space import Encoder
from vmmoe_jax.decoders.base import NEAREST, Decoder, DecoderRequest, open_decoder
from vmmoe_jax.decoders.nearest import Bank, DatasetBank, SampledBank
from vmmoe_jax.decoders.options import DecodeOptions
from vmmoe_jax.inference import decoding, generation
from vmmoe_jax.inference.bundle import Bundle, write_bundle
from vmmoe_jax.inference.decoding import Cache, Prediction, Sequences
from vmmoe_jax.inference.encoders import SHORT_TEXT, encoder_for, light_encoder
from vmmoe_jax.inference.options import Sampling
from vmmoe_jax.inference.predictor import Predictor, Reading, Samples, Scorer, require_numbers
from vmmoe_jax.inference.stored import TYPICAL_NORM, stored_model
from vmmoe_jax.model.definition import Shapes, StoredModel, Weights
from vmmoe_jax.model.inputs import NO_DOMAIN
from vmmoe_jax.model.moe import Routing
from vmmoe_jax.settings import grouped

Vectors = Float32[np.ndarray, "n width"]

MAX_STEPS = 1_000_000


class Activations(NamedTuple):
    """Row `t` is what the network computed on reading concept `t`."""

    layers: Float32[np.ndarray, "n layers width"]  # the residual stream after each block
    hidden: Float32[np.ndarray, "n width"]  # the last of them, after the final norm
    routing: Routing  # `probabilities` and `usage`, each [n, layers, experts]
    heads: dict[str, Any]  # each head's outputs, a plug-in's too


class Model:
    """A trained VMMoE. NumPy in, NumPy out; the domain is optional everywhere."""

    def __init__(
        self, path: Path, *, data: Dataset | None = None, encoder: str | Path | None = None, brief: bool = False
    ) -> None:
        self.stored, self.dataset = stored_model(path), data
        self._model = model = self.stored.model()
        self.config, self.space, self.domains, self.step = model.config.model, model.space, model.domains, model.step
        self.lineage = model.lineage
        self._encoder_location = None if encoder is None else str(encoder)
        if data:
            self.space.require_same(data.space, ours="the model", theirs=f"the data set {data.path}")
        self._predictor = Predictor(model, brief=brief)
        self._decoders: dict[str, tuple[DecodeOptions, Decoder]] = {}

    def __repr__(self) -> str:
        size = f"{self._predictor.model_def.parameters():,} parameters"
        return f"<Model {self.stored.folder}: step {self.step}, {size}, {self.space.encoder}>"

    def split(self, text: str) -> list[str]:
        """Any amount of text as concepts, the way `prepare` makes them."""
        return _split(text, self.encoder)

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
        """Row `t` ranks each candidate as concept `t + 1`. Higher is likelier, whatever the other candidates."""
        return self.scorer(self.space.checked(candidates))(self._read_one(x, domain, roles, keep=("query",)).queries)

    def read(self, x: ArrayLike, *, domain: str | None = None, roles: Sequence[Role] | None = None) -> Activations:
        """Each layer's hidden states and routing."""
        return Activations(**self._read_one(x, domain, roles, keep=Activations._fields).details)

    def sample(
        self, x: ArrayLike, count: int = 1, *, domain: str | None = None, seed: int = 0, **options: float
    ) -> Float32[np.ndarray, "n count width"]:
        """Row `t` holds independent draws of concept `t + 1`. The options are `temperature` and `guidance`."""
        if not self.config.sample_head:
            raise UserError(
                "this model has no sample head: train one, or add one with --init, with model.sample_head=true"
            )
        (sampling,) = grouped(options | {"drafts": count, "seed": seed}, Sampling)
        return self.draws(self._read_one(x, domain, None, keep=("sample",)).details["sample"], sampling)

    def generate(
        self,
        x: ArrayLike,
        steps: int = 8,
        *,
        ending: ArrayLike | None = None,
        seed: int = 0,
        may_stop: bool = True,
        domain: str | None = None,
        roles: Sequence[Role] | None = None,
        raw: bool = False,
        **options: Any,
    ) -> Vectors:
        """The next `steps` concepts, or those between `x` and `ending`. Fewer if the document or the bank ends.

        With a bank they are real concepts, none repeated, unless `raw`. The options are `Sampling`'s fields.
        A batch of openings of one length, `[rows, n, width]`, gives `[rows, steps, width]`. `roles` has one for each
        concept of an opening. After a prompt or a response, the new concepts are a response.
        """
        given = np.asarray(x)
        batched = given.ndim == 3 and len(given) > 0
        openings = np.stack([self.space.checked(opening) for opening in (given if batched else [given])])
        # A run's answer must not change in kind when its data set moves.
        bank = None if raw else self.bank if isinstance(self.stored, Bundle) else self.require_bank()
        propose = None if bank is None else generation.from_bank(bank)
        (sampling,) = grouped(options | {"seed": seed}, Sampling)
        course: dict[str, Any] = {"ending": ending, "may_stop": may_stop and not batched, "domain": domain}
        if roles is not None:
            known = _checked_roles(roles, openings.shape[1])
            following = Role.RESPONSE if known[-1] in (Role.PROMPT, Role.RESPONSE) else Role.CONTEXT
            course["roles"] = np.pad(known, (0, min(max(steps, 0), MAX_STEPS)), constant_values=following)
        generated, _ = self.roll_out(openings, steps, sampling, propose=propose, **course)
        if generated.shape[1] < steps and (not may_stop or ending is not None):
            raise UserError(f"the bank has nothing new to say after {generated.shape[1]} of {steps} steps")
        return generated if batched else generated[0]

    def continue_text(
        self,
        text: str,
        steps: int = 8,
        *,
        ending: str | None = None,
        may_stop: bool = True,
        domain: str | None = None,
        decoder: str | Path = NEAREST,
        **options: Any,
    ) -> dict[str, Any]:
        """What `vmmoe generate --json` prints. The options are the fields of `Sampling` and of `DecodeOptions`."""
        sampling, decode_options = grouped(options, Sampling, DecodeOptions)
        if retrieved := decoder == NEAREST:
            self.require_bank()
        encoder = (retrieved and len(text) + len(ending or "") <= SHORT_TEXT and self._light_encoder) or self.encoder
        opening, closing = _split(text, encoder), [] if ending is None else _split(ending, encoder)
        if not opening or (ending is not None and not closing):
            raise UserError(f"the {'ending' if opening else 'opening'} text is empty")
        # An ending of several concepts is reached by way of its first.
        x, target = encoder.encode(opening), encoder.encode(closing[:1]) if closing else None
        course: dict[str, Any] = {"ending": target, "may_stop": may_stop, "domain": domain}
        if retrieved:
            sentences = self.decode(self.generate(x, steps, **course, **asdict(sampling)))
        else:
            write = self._decoder(str(decoder), decode_options).decode
            propose = generation.from_decoder(write, self.encoder, seed=sampling.seed)
            _, (sentences,) = self.roll_out(x[None], steps, sampling, propose=propose, **course)
            if len(sentences) < steps and (closing or not may_stop):
                raise UserError(f"the decoder has nothing new to say after {len(sentences)} of {steps} steps")
        return {"opening": opening, "sentences": sentences, "ending": closing, "retrieved": retrieved}

    def decode(self, vectors: ArrayLike, decoder: str | Path = NEAREST, **options: int) -> list[str]:
        """A text for each row, from a registered decoder or a folder. The options are `DecodeOptions`' fields."""
        opened = self._decoder(str(decoder), *grouped(options, DecodeOptions))
        return opened.decode(np.asarray(vectors)) if np.size(vectors) else []

    def export(self, out: str | Path, *, bank: int = 0) -> dict[str, Any]:
        """Writes these weights as a bundle. A `bank` of that many training concepts puts corpus text in it."""
        sample = None
        if bank:
            if not isinstance(self.bank, DatasetBank):
                raise UserError("a bank is drawn from a data set: load the model with data=")
            sample = SampledBank.of(self.bank.dataset, bank)
        return write_bundle(self._model, self._predictor.weights, local_path(out), bank=sample).summary()

    def in_memory(self) -> StoredModel:
        """These very weights, for a new run to start from. The folder may hold later ones by now."""

        def read(shapes: Shapes) -> Weights:
            return jax.device_put(self._predictor.weights, {name: like.sharding for name, like in shapes.items()})

        return replace(self._model, read=read, scanned=False)

    def init_cache(
        self, length: int, *, ending: ArrayLike | None = None, domain: str | None = None, roles: ArrayLike | None = None
    ) -> Cache:
        """An empty cache for `decode_step`, for up to `length` concepts a row. A row's `ending` comes right after.

        `roles` has one for each of those concepts, `[length]` or `[rows, length]`.
        """
        if ending is not None and not self.config.endings:
            raise UserError("this model was not trained to reach an ending: that takes model.endings=true")
        endings = None if ending is None else self.space.checked(np.atleast_2d(ending))
        by_row = None if roles is None else np.stack([_checked_roles(row, length) for row in np.atleast_2d(roles)])
        return Cache(length, self._tag(domain), endings, by_row)

    def decode_step(self, cache: Cache, x: ArrayLike) -> tuple[Cache, Prediction]:
        """Reads `[rows, n, width]` more concepts. It uses the cache up, and gives the next with its prediction."""
        if np.ndim(x) != 3 or (cache.window and np.shape(x)[0] != len(cache.window[0])):
            raise UserError(f"decode_step takes [rows, n, width], with the same rows each time, not {np.shape(x)}")
        vectors = self.space.checked(np.reshape(x, (-1, np.shape(x)[2]))).reshape(np.shape(x))
        cache, prediction = decoding.decode_step(self._predictor, _with_rows(cache, len(vectors)), vectors)
        require_numbers(prediction.predictions)
        return cache, prediction

    def roll_out(
        self,
        openings: Sequences,
        steps: int,
        sampling: Sampling,
        *,
        ending: ArrayLike | None = None,
        domain: str | None = None,
        roles: ArrayLike | None = None,
        **options: Any,
    ) -> tuple[Sequences, list[list[str]]]:
        """`generate` with any proposer or feedback. The options are those of `generation.generate`."""
        if not 0 <= steps <= MAX_STEPS:
            raise UserError(f"steps is a number from 0 to {MAX_STEPS:,}, not {steps}")
        cache = self.init_cache(openings.shape[1] + steps, ending=ending, domain=domain, roles=roles)
        return generation.generate(self._predictor, _with_rows(cache, len(openings)), openings, sampling, **options)

    def read_documents(
        self,
        documents: Sequence[np.ndarray],
        *,
        domain: str | None = None,
        roles: Sequence[np.ndarray] | None = None,
        keep: Sequence[str] = ("query",),
    ) -> Reading:
        """Many at once. `keep` names what is wanted beside the predictions, as in `Predictor.read`."""
        joined = np.zeros(sum(map(len, documents)), np.uint8) if roles is None else np.concatenate(roles)
        return self._predictor.read(documents, joined, domain=self._tag(domain), keep=keep)

    def scorer(self, candidates: np.ndarray, *, shortlist: bool = False) -> Scorer:
        """Prepares the candidates once, for any number of a `Reading`'s queries. A `shortlist` serves only to rank."""
        if shortlist and self.shortlist:
            return self._predictor.shortlist_scorer(candidates, self.shortlist)
        return self._predictor.scorer(candidates, reranks=bool(self.shortlist))

    @property
    def shortlist(self) -> int | None:
        """How many candidates a shortlist has. None if nothing reranks them."""
        keys = self._model.config.model_keys()
        return keys.get("model.shortlist") if keys.get("model.reranker") else None

    def draws(self, conditions: Any, sampling: Sampling) -> Samples:
        """From the sample head's outputs at some of a `Reading`'s positions."""
        return self._predictor.sample_many(conditions, sampling)

    @cached_property
    def encoder(self) -> Encoder:
        return encoder_for(self.space, self._encoder_location)

    @cached_property
    def _light_encoder(self) -> Encoder | None:
        return light_encoder(self.space, self._encoder_location)

    @cached_property
    def bank(self) -> Bank | None:
        """The data set given to `load`, or else a bundle's own bank, or a run's own data set."""
        if self.dataset:
            return DatasetBank(self.dataset)
        if isinstance(self.stored, Bundle):
            return self.stored.bank()
        return DatasetBank(self.stored.dataset()) if self.stored.data.exists() else None

    def require_bank(self) -> Bank:
        if self.bank is None and not isinstance(self.stored, Bundle):
            raise UserError(
                f"the data set of {self.stored.folder} is no longer at {self.stored.data}: say where it is with --data "
                "(data= in Python). `generate(raw=True)` and other decoders need none"
            )
        if self.bank is None:
            raise UserError(
                f"{self.stored.folder} holds no text for the nearest decoder to retrieve: "
                "name a data set with --data (data= in Python), or export with --bank N"
            )
        return self.bank

    def _read_one(self, x: ArrayLike, domain: str | None, roles: Sequence[Role] | None, keep: Sequence[str]) -> Reading:
        vectors = self.space.checked(x)
        by_document = None if roles is None else [_checked_roles(roles, len(vectors))]
        return self.read_documents([vectors], domain=domain, roles=by_document, keep=keep)

    def _decoder(self, name: str, options: DecodeOptions) -> Decoder:
        if name not in self._decoders or self._decoders[name][0] != options:  # one of each, as it may hold gigabytes
            norm = float(self._predictor.weights[TYPICAL_NORM])
            request = DecoderRequest(name, self.space, norm, lambda: self.encoder, self.require_bank, options)
            self._decoders[name] = options, open_decoder(request)
        return self._decoders[name][1]

    def _tag(self, domain: str | None) -> int:
        if domain is not None and domain not in self.domains:
            raise UserError(f"unknown domain '{domain}': the model knows {', '.join(self.domains)}")
        return NO_DOMAIN if domain is None else self.domains.index(domain)


def _split(text: str, encoder: Encoder) -> list[str]:
    with needs_extra("prep"):
        from data_prep.concepts import split_text
    return split_text(text, encoder)


def _checked_roles(roles: Sequence[Role] | np.ndarray, count: int) -> np.ndarray:
    if len(roles) != count or not set(roles) <= set(Role):
        raise UserError(f"roles needs a data_prep.document.Role for each of the {count} concepts")
    return np.array(roles, np.uint8)


def _with_rows(cache: Cache, rows: int) -> Cache:
    if cache.endings is not None and len(cache.endings) != rows:
        raise UserError(f"an ending is one concept for each opening: {rows} wanted, and {len(cache.endings)} given")
    if cache.roles is not None and len(cache.roles) not in (1, rows):
        raise UserError(f"roles are for one opening or for each: {rows} wanted, and {len(cache.roles)} given")
    return cache
