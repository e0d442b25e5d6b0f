"""Which documents are held out. A document's split depends on no other document, so parts agree on it."""

from enum import IntEnum

from data_prep.checksums import hash64
from data_prep.document import Document
from data_prep.errors import UserError

HELD_OUT_SHARE = 0.1
HELD_OUT_BYTES = 64 << 20  # of text in each held-out split: many times what evaluation reads
CONCEPT_BYTES = 256  # a generous concept, to size what a limit leaves of a source


class Split(IntEnum):
    """The values are stored in data sets."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


def held_out_share(size: int, max_concepts: int | None = None) -> float:
    """The share of validation, and of test, in `size` bytes of text. It falls by halves, so an edit rarely moves it."""
    share, size = HELD_OUT_SHARE, min(size, CONCEPT_BYTES * max_concepts) if max_concepts else size
    while share * size > HELD_OUT_BYTES:
        share /= 2
    return share


def split_of(document: Document, *, share: float, keyed_share: float) -> Split:
    """`share` is the source's own. A key may recur in other sources, so `keyed_share` is the whole data set's."""
    if document.split_key is None:
        # Without white space, so that a copy that is wrapped differently cannot land in another split.
        key = b"".join(passage.text.encode().translate(None, b" \t\r\n") for passage in document.passages)
    else:
        key, share = document.split_key.encode(), keyed_share
    position = hash64(key) / 2**64
    # The two grow from opposite ends, so no share ever turns a test document into a validation one.
    return Split.VALIDATION if position < share else Split.TEST if position >= 1 - share else Split.TRAIN


def held_out_split(name: str) -> Split:
    if str(name).lower() not in ("validation", "test"):
        raise UserError(f"split is validation or test, not {name!r}")
    return Split[name.upper()]
