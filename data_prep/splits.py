"""Which documents are held out. A split follows a document's normalised text, and a near-copy follows its original."""

import json
import sqlite3
from collections import defaultdict
from enum import IntEnum

import numpy as np

from data_prep.document import Document
from data_prep.errors import UserError
from data_prep.fingerprints import NEARLY_ALL, NOBODY, Fingerprints, Keys, fingerprints, identity, originals, whole_text

HELD_OUT_SHARE = 0.1  # for validation, and again for test
SKETCH, THINNING = 32, 16  # the index takes a document's smallest fingerprints: so many, or one in so many if more

COPIES_GIVEN = "near-copy of a document given as validation or test"
COPIES_SEVERAL = "near-copy of documents in several splits"


class Split(IntEnum):
    """The values are stored in data sets."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


Shares = dict[Split, float]  # of a document's text, by the split that it copies them from
HELD_OUT = (Split.VALIDATION, Split.TEST)


def split_named(name: str | None) -> Split | None:
    """From the value of `as=`."""
    if name is not None and str(name).strip().upper() not in Split.__members__:
        raise UserError(f"as= takes train, validation or test, not {name!r}")
    return None if name is None else Split[name.strip().upper()]


def held_out_split(name: str) -> Split:
    if str(name).lower() not in ("validation", "test"):
        raise UserError(f"split is validation or test, not {name!r}")
    return Split[name.upper()]


def split_of_key(key: str) -> Split:
    return _split_of(identity(key))


def _split_of(signed_hash: int) -> Split:
    position = signed_hash / 2**64 + 0.5
    return (
        Split.VALIDATION if position < HELD_OUT_SHARE else Split.TEST if position >= 1 - HELD_OUT_SHARE else Split.TRAIN
    )


def scratch_table(columns: str) -> sqlite3.Connection:
    """The table `seen`, which spills to a temporary file so that memory does not grow with the corpus."""
    database = sqlite3.connect("")
    database.execute("PRAGMA cache_size = -131072")  # KiB
    database.execute(f"CREATE TABLE seen ({columns}) WITHOUT ROWID")
    return database


class SplitIndex:
    """The splits of the documents so far, by their sketches."""

    def __init__(self) -> None:
        self._database = scratch_table("key INTEGER PRIMARY KEY, owner INTEGER, holders INTEGER")
        self._splits, self._given = bytearray(), bytearray()

    def add(self, keys: Keys, split: Split, *, given: bool) -> None:
        """`given` says that the user gave it as validation or test."""
        insert = "INSERT INTO seen SELECT value, ?, 1 FROM json_each(?) WHERE true"
        arguments = len(self._splits), json.dumps(_sketch(keys))
        self._database.execute(f"{insert} ON CONFLICT DO UPDATE SET holders = holders + 1", arguments)
        self._splits.append(split)
        self._given.append(given)

    def add_all(self, documents: Fingerprints, splits: np.ndarray, *, given: bool) -> None:
        for keys, split in zip(documents.by_document(documents.keys), splits.tolist(), strict=True):
            self.add(keys, split, given=given)

    def copied(self, keys: Keys) -> tuple[Shares, bool]:
        """What a document copies, and whether any of that was given as held out."""
        shares, sketch = defaultdict[Split, float](float), _sketch(keys)
        query = "SELECT wanted.key, owner, holders FROM json_each(?) AS wanted JOIN seen ON seen.key = wanted.value"
        if not (self._splits and (rows := self._database.execute(query, (json.dumps(sketch),)).fetchall())):
            return shares, False
        (places, *known), owners, holders = np.array(rows).T, np.full(len(sketch), NOBODY), np.zeros(len(sketch), int)
        owners[places], holders[places] = known
        found = originals(owners, holders, weight=len(keys) / len(sketch))
        for document, share in found.items():
            shares[Split(self._splits[document])] += share
        return shares, any(self._given[document] for document in found)

    def close(self) -> None:
        self._database.close()


def _fingerprints(document: Document) -> Keys:
    return fingerprints(whole_text((passage.text, passage.role) for passage in document.passages))


def _sketch(keys: Keys) -> list[int]:
    return keys[: 1 + max(SKETCH, len(keys) // THINNING)].tolist()


class Splitter:
    """Gives each document its split. Every part of `prepare` meets them in the same order, and so agrees."""

    def __init__(self) -> None:
        self.index = SplitIndex()  # the data set to be
        self.before = SplitIndex()  # the stored documents of sources that are read again, which keep their splits
        self._whole: tuple[Document | None, Shares, bool] = None, {}, False

    def split(self, document: Document, given: Split | None) -> Split | str:
        """Or else the reason to leave it out."""
        keys, key = _fingerprints(document), None
        if given not in HELD_OUT:
            copied, copies_given = self._copied(document, keys)
            if copies_given:
                return COPIES_GIVEN
            if given is None and len(copied) > 1 and sum(copied.values()) >= NEARLY_ALL:
                return COPIES_SEVERAL
        if (split := given) is None:
            if document.split_key is not None:
                key = np.array([identity(f"key {document.split_key}")])
                copied = self.index.copied(key)[0] or copied
            if followed := self.before.copied(keys)[0] or copied:
                split = max(followed, key=followed.__getitem__)
            else:
                split = _split_of(keys.item(0)) if document.split_key is None else split_of_key(document.split_key)
        for each in [keys] if key is None else [keys, key]:
            self.index.add(each, split, given=given in HELD_OUT)
        return split

    def _copied(self, document: Document, keys: Keys) -> tuple[Shares, bool]:
        """The sketch of a long original is too thin to know one part by, so a divided document is tried whole."""
        if (whole := document.part_of) is not self._whole[0]:
            self._whole = whole, *(self.index.copied(_fingerprints(whole)) if whole else ({}, False))
        _, of_whole, given = self._whole
        if len(of_whole) == 1 and sum(of_whole.values()) >= NEARLY_ALL:
            return of_whole, given
        return self.index.copied(keys)

    def close(self) -> None:
        self.index.close()
        self.before.close()
