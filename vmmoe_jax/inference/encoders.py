"""Text to vectors: finding the encoder that a name stands for. Of the two kinds, `data_prep` cannot know of slots."""

from typing import Any, cast

from data_prep.errors import UserError, needs_extra
from data_prep.space import Encoder, Space
from vmmoe_jax.decoders.options import slots_folder

SLOTS_POOLING = "slots"
SHORT_TEXT = 4_000  # characters, which the light encoder gets through in less time than PyTorch takes to import


def load_encoder(name: str, *, max_tokens: int | None = None, prefix: str = "") -> Encoder:
    """A sentence-transformers model, or a folder from `vmmoe train-slots`."""
    with needs_extra("prep"):
        from data_prep import encoder as sentence_encoder
    if not (folder := slots_folder(name)):
        return sentence_encoder.load_encoder(name, max_tokens=max_tokens, prefix=prefix)
    from vmmoe_jax.studies.slots.codec import ThoughtSlots

    if prefix:
        raise UserError(f"the slots in {name} take no prefix")
    slots = ThoughtSlots(folder)
    if max_tokens not in (None, slots.space.max_tokens):
        raise UserError(f"the slots in {name} take a budget of {slots.space.max_tokens} tokens, not {max_tokens}")
    sentence_encoder.remember(slots.space, folder.resolve())
    return slots


def choose_encoder(given: Any, space: Space | None, max_tokens: int | None, prefix: str, *, weights: bool) -> Encoder:
    """From an encoder, a name or nothing, and any space that it must have. Without `weights` it only counts tokens."""
    from data_prep.encoder import DEFAULT_ENCODER, locate

    if hasattr(given, "space"):
        if prefix and prefix != given.space.prefix:
            raise UserError("an encoder that is already loaded has its prefix: give prefix= to load_encoder")
        (space or given.space).require_same(given.space, ours="the vectors of like=", theirs="the encoder")
        return given
    name = None if given is None else str(given)
    if space and weights:
        return encoder_for(space, name)
    name, budget = name or (locate(space) if space else DEFAULT_ENCODER), space.max_tokens if space else max_tokens
    prefix = space.prefix if space else prefix
    if weights or slots_folder(name):
        return load_encoder(name, max_tokens=budget, prefix=prefix)
    from data_prep.encoder import load_tokenizer

    return cast(Encoder, load_tokenizer(name, max_tokens=budget, prefix=prefix))


def light_encoder(space: Space, location: str | None = None) -> Encoder | None:
    """One that starts at once and suits a `SHORT_TEXT`, if there is one for this space.

    A `location` is left to `encoder_for`, which notes it for later commands.
    """
    from vmmoe_jax.inference.numpy_encoder import NumpyEncoder

    return None if location else NumpyEncoder.find(space)


def encoder_for(space: Space, location: str | None = None) -> Encoder:
    """The encoder that makes vectors of a recorded space. `location` says where it is, if the user knows better."""
    with needs_extra("prep"):
        from data_prep.encoder import encoder_for as sentence_encoder_for
    if space.pooling != SLOTS_POOLING and not (location and slots_folder(location)):
        return sentence_encoder_for(space, location)
    from data_prep.encoder import locate

    location = location or locate(space)
    encoder = load_encoder(location)
    space.require_same(encoder.space, ours="the stored vectors", theirs=f"the encoder {location}")
    return encoder
