"""Text to vectors: finding the encoder that a name stands for. Of the two kinds, `data_prep` cannot know of slots."""

from data_prep.errors import UserError, needs_extra
from data_prep.space import Encoder, Space, TokenCounter
from vmmoe_jax.decoders.options import slots_folder

SLOTS_POOLING = "slots"


def load_encoder(name: str | None, *, max_tokens: int | None = None) -> Encoder:
    """A sentence-transformers model, by default GTR-T5, or a folder from `vmmoe train-slots`."""
    with needs_extra("prep"):
        from data_prep import encoder as sentence_encoder
    name = name or sentence_encoder.DEFAULT_ENCODER
    if not (folder := slots_folder(name)):
        return sentence_encoder.load_encoder(name, max_tokens=max_tokens)
    from vmmoe_jax.studies.slots.codec import ThoughtSlots

    slots = ThoughtSlots(folder)
    if max_tokens not in (None, slots.space.max_tokens):
        raise UserError(f"the slots in {name} take a budget of {slots.space.max_tokens} tokens, not {max_tokens}")
    sentence_encoder.remember(slots.space, folder.resolve())
    return slots


def load_tokenizer(name: str | None, *, max_tokens: int | None = None) -> TokenCounter:
    with needs_extra("prep"):
        from data_prep.encoder import DEFAULT_ENCODER
        from data_prep.encoder import load_tokenizer as weightless
    name = name or DEFAULT_ENCODER
    return (load_encoder if slots_folder(name) else weightless)(name, max_tokens=max_tokens)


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
