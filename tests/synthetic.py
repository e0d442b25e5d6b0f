"""Data sets for tests, written by the real writer with no PyTorch."""

import hashlib
import random
import textwrap
from dataclasses import dataclass

import numpy as np

from data_prep.dataset import Dataset
from data_prep.document import Document, Passage
from data_prep.errors import UserError
from data_prep.prepare import prepare
from data_prep.space import Space


class HashEncoder:
    """Gives each text its own fixed unit vector. Tokens are words."""

    def __init__(self, width=16, max_tokens=32):
        self.space = Space("hash", "hash", "mean", dense=False, normalized=True, max_tokens=max_tokens, width=width)

    def count_tokens(self, texts):
        return np.array([len(text.split()) for text in texts], np.int64)

    def encode(self, texts):
        if (self.count_tokens(texts) > self.space.max_tokens).any():
            raise UserError(f"a text is over the budget of {self.space.max_tokens} tokens")
        noise = b"".join(hashlib.shake_128(text.encode()).digest(2 * self.space.width) for text in texts)
        vectors = np.frombuffer(noise, "<i2").reshape(len(texts), self.space.width).astype(np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class TableEncoder(HashEncoder):
    """Looks each text's vector up."""

    def __init__(self, vectors, revision):
        width = len(next(iter(vectors.values())))
        self.space = Space("synthetic", revision, "mean", dense=False, normalized=False, max_tokens=32, width=width)
        self.vectors = vectors

    def encode(self, texts):
        return np.array([self.vectors[text] for text in texts], np.float32)


@dataclass
class ListSource:
    """A source of the given documents. An exception among them is raised in its turn."""

    domain: str
    items: list
    location: str = "memory"
    kind: str = "list"

    def fingerprint(self):
        return hashlib.sha256(repr(self.items).encode()).hexdigest()

    def size(self):
        return sum(len(p.text) for item in self.items if isinstance(item, Document) for p in item.passages)

    def documents(self):
        for item in self.items:
            if isinstance(item, Exception):
                raise item
            yield item


def document(texts, split_key=None):
    """A document of ready-made concepts."""
    return Document(tuple(Passage(text, "concept") for text in texts), "memory", split_key)


def one_concept_a_passage(document, counter):
    return [(passage.text, passage.role) for passage in document.passages]


def write_dataset(path, documents, *, revision="synthetic"):
    """`documents` maps a domain to each document's [n, width] vectors. They are stored in that order.

    A document's split follows from its domain and its number alone. Calling this again with a further domain adds it.
    """
    vectors, sources = {}, []
    for domain, arrays in documents.items():
        items = []
        for number, array in enumerate(arrays):
            # Other vectors must mean other text, or two data sets of one shape would count as the same.
            mark = hashlib.sha256(np.asarray(array).tobytes()).hexdigest()[:8]
            texts = [f"Concept {position} of {domain} document {number} ({mark})." for position in range(len(array))]
            vectors.update(zip(texts, array, strict=True))
            items.append(document(texts, split_key=f"{domain} {number}"))
        sources.append(ListSource(domain, items, location=domain))
    prepare(sources, path, TableEncoder(vectors, revision), split_document=one_concept_a_passage, min_concepts=1)
    return Dataset(path)


def stories(count, seed, sentences=6):
    """Prose of made-up words, in which no two texts share a phrase."""
    rng = random.Random(seed)

    def sentence():
        words = ("".join(rng.choices("bdfgklmnprstvaeiou", k=rng.randint(3, 7))) for _ in range(rng.randint(6, 10)))
        return " ".join(words).capitalize() + "."

    return [" ".join(sentence() for _ in range(sentences)) for _ in range(count)]


DISGUISES = {
    "same": lambda text: text,
    "case": str.title,
    "no-break spaces": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}", 3),
    "wrapped": lambda text: textwrap.fill(text, 50),
    "closing line": lambda text: f"{text} Thank you for reading, and please come back soon.",
    "a word changed": lambda text: text.replace(text.split()[20], "otherwise"),
}
