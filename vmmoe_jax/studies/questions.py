"""BATS' pairs as questions that do not give their answer away."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_prep.tasks.bats import Pair
from vmmoe_jax.evaluate.pool import domain_rng


@dataclass(frozen=True)
class Question:
    pair: Pair
    candidates: list[str]  # words, of which at least one is right and one wrong
    examples: list[Pair]  # others of the relation, each to be the first half of an analogy


def contains(text: str, phrase: str) -> bool:
    """As whole words, so "unable" does not contain "able"."""
    return phrase in text and re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", text) is not None


def without_giveaways(pairs: Sequence[Pair]) -> list[Pair]:
    """Strikes the answers that a pair's word or opening contains, such as the plural of "series"."""
    struck = (replace(pair, answers=tuple(a for a in pair.answers if not _asks(pair, a))) for pair in pairs)
    return [pair for pair in struck if pair.answers]


def questions_of(relations: Mapping[str, Sequence[Pair]], most: int | None) -> dict[str, list[Question]]:
    """For each relation that has any, up to `most` questions. The pairs must be `without_giveaways`."""
    # Within one relation, spelling alone finds "achiever". So it also has to beat "achieves" and "achievement".
    elsewhere = defaultdict(list)
    for pairs in relations.values():
        for pair in pairs:
            elsewhere[pair.word].append(pair.answers[0])
    questions = {}
    for code, pairs in relations.items():
        shuffled = (pairs[index] for index in domain_rng(0, code, "questions").permutation(len(pairs)))
        asked = (_question(pair, pairs, elsewhere[pair.word]) for pair in shuffled)
        if usable := [q for q in asked if q.examples and not np.isin(q.candidates, q.pair.answers).all()]:
            questions[code] = usable[:most]
    return questions


def _question(pair: Pair, relation: Sequence[Pair], rivals: Sequence[str]) -> Question:
    words = dict.fromkeys([*(other.answers[0] for other in relation), *rivals])
    # "plato is greek" is no example for "aristotle is greek".
    stated = ((other, other.sentence(other.answers[0]).lower()) for other in relation)
    examples = [other for other, text in stated if not any(contains(text, answer) for answer in pair.answers)]
    return Question(pair, [word for word in words if not _asks(pair, word)], examples)


def _asks(pair: Pair, word: str) -> bool:
    return contains(pair.opening.lower(), word)
