"""Text in, text out: what `vmmoe generate` does."""

from dataclasses import asdict
from typing import Any

import numpy as np

from data_prep.errors import UserError
from vmmoe_jax.infer.decoding import NEAREST, DecodeOptions
from vmmoe_jax.infer.model import Model
from vmmoe_jax.infer.options import Sampling
from vmmoe_jax.infer.writing import Writer


def continue_text(
    model: Model,
    text: str,
    *,
    steps: int,
    ending: str | None = None,
    may_stop: bool = True,
    domain: str | None = None,
    sampling: Sampling = Sampling(),  # noqa: B008 (it is frozen)
    decoder: str = NEAREST,
    options: DecodeOptions = DecodeOptions(),  # noqa: B008
) -> dict[str, Any]:
    """An ending of several concepts is reached by way of its first."""
    if retrieved := decoder == NEAREST:
        model.require_bank()
    opening, closing = model.split(text), [] if ending is None else model.split(ending)
    if not opening or (ending is not None and not closing):
        raise UserError(f"the {'ending' if opening else 'opening'} text is empty")
    x = model.encode(opening)
    course: dict[str, Any] = {
        "may_stop": may_stop,
        "domain": domain,
        "ending": model.encode(closing[:1]) if closing else None,
    }

    def decode(vectors: np.ndarray) -> list[str]:
        return model.decode(vectors, decoder, **asdict(options))

    if retrieved:
        sentences = decode(model.generate(x, steps, **course, **asdict(sampling)))
    else:
        writer = Writer(model.encoder, decode, seed=sampling.seed)
        sentences = [writer.text_of(row) for (row,) in model.continuation(x[None], steps, sampling, writer, **course)]
        if len(sentences) < steps and (closing or not may_stop):
            raise UserError(f"the decoder has nothing new to say after {len(sentences)} of {steps} steps")
    return {"opening": opening, "sentences": sentences, "ending": closing, "retrieved": retrieved}
