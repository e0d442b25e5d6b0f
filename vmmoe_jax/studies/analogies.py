"""Atomic against contextualised concepts: BATS' questions as bare words, and as sentences."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from tqdm import tqdm

from data_prep.errors import UserError
from data_prep.files import local_path
from data_prep.tasks.bats import GROUPS, Pair, read_bats
from vmmoe_jax import api, metrics
from vmmoe_jax.decoders.base import NEAREST
from vmmoe_jax.decoders.overlap import bleu, rouge_l
from vmmoe_jax.evaluation.pool import domain_rng
from vmmoe_jax.evaluation.ranking import Figures, compare
from vmmoe_jax.evaluation.summary import expert_figures
from vmmoe_jax.inference.model import Model, Vectors

TOP = 5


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
        shuffled = (pairs[index] for index in domain_rng(0, code, "questions").permutation(len(pairs)).tolist())
        asked = (_question(pair, pairs, elsewhere[pair.word]) for pair in shuffled)
        if usable := [q for q in asked if q.examples and not np.isin(q.candidates, q.pair.answers).all()]:
            questions[code] = usable[:most]
    return questions


def _question(pair: Pair, relation: Sequence[Pair], negatives: Sequence[str]) -> Question:
    words = dict.fromkeys([*(other.answers[0] for other in relation), *negatives])
    # "plato is greek" is no example for "aristotle is greek".
    stated = ((other, other.sentence(other.answers[0]).lower()) for other in relation)
    examples = [other for other, text in stated if not any(contains(text, answer) for answer in pair.answers)]
    return Question(pair, [word for word in words if not _asks(pair, word)], examples)


def _asks(pair: Pair, word: str) -> bool:
    return contains(pair.opening.lower(), word)


class Form(NamedTuple):
    """How a pair is put into text."""

    query: Callable[[Pair], str]
    candidate: Callable[[Pair, str], str]
    concept: Callable[[Pair], str]  # for the decoder and the router


FORMS = {
    "words": Form(lambda pair: pair.word, lambda _, answer: answer, lambda pair: pair.word),
    # Every candidate repeats the query's own opening, so only the answer tells them apart.
    "sentences": Form(lambda pair: pair.opening, Pair.sentence, lambda pair: pair.sentence(pair.answers[0])),
}


def run(
    model: Path, bats: Path, *, questions: int | None, samples: int, data: Path | None, encoder: str | None, **how: Any
) -> dict[str, Any]:
    """`how` is for `Model.decode`."""
    pairs, loaded = read_bats(local_path(bats)), api.load(model, data=data, encoder=encoder)
    result = study_analogies(loaded, pairs, partial(loaded.decode, **how), questions=questions, samples=samples)
    return result | {"retrieved": how["decoder"] == NEAREST}


def study_analogies(
    model: Model,
    bats: Mapping[str, Sequence[Pair]],
    decode: Callable[[Vectors], list[str]],
    *,
    questions: int | None,
    samples: int,
) -> dict[str, Any]:
    """Asks up to `questions` of each relation, and decodes `samples` pairs in all."""
    relations = {code: kept for code, pairs in bats.items() if (kept := without_giveaways(pairs))}
    if not (asked := questions_of(relations, questions)):
        raise UserError("no question can be asked: a relation needs two pairs with different answers")
    rng, pairs = np.random.default_rng(0), [pair for own in relations.values() for pair in own]
    sampled = [pairs[index] for index in rng.permutation(len(pairs))[:samples]]
    # First, so that a decoder that cannot be opened costs no wait.
    forms: dict[str, dict[str, Any]] = {name: _round_trip(model, decode, form, sampled) for name, form in FORMS.items()}

    counts = np.array([len(own) for own in asked.values()])
    groups = np.repeat([GROUPS[code[0]] for code in asked], counts)
    figures: dict[str, Figures] = {}
    for name, form in FORMS.items():
        results = [_relation(model, form, relations[code], asked[code]) for code in tqdm(asked, desc=name, delay=2)]
        top, analogy = np.concatenate([scores for scores, _ in results]).T
        figures[name] = {"top_5": top, "analogy": analogy}
        usage = model.read_documents([concepts for _, concepts in results], keep=()).expert_usage
        routing = expert_figures([usage], model.config.cluster_of_expert)
        forms[name] |= _means(figures[name], groups) | {
            key: routing[key] if routing else 0.0 for key in ("entropy", "max_entropy")
        }
    top, analogy = np.array([_by_chance(question) for own in asked.values() for question in own]).T
    return {
        "relations": len(asked),
        "questions": int(counts.sum()),
        "pairs_that_contain_their_answer": sum(map(len, bats.values())) - len(pairs),
        "decoded": len(sampled),
        **forms,
        "chance": _means({"top_5": top, "analogy": analogy}, groups),
        "sentences_against_words": compare(figures["sentences"], figures["words"], counts, rng),
    }


def _relation(
    model: Model, form: Form, pairs: Sequence[Pair], questions: Sequence[Question]
) -> tuple[Float[np.ndarray, "questions 2"], Vectors]:
    """Each question's match and analogy accuracy, and the relation's concepts. No text is embedded twice."""
    texts = [text for p in pairs for text in (form.query(p), form.candidate(p, p.answers[0]), form.concept(p))]
    texts += [form.candidate(question.pair, word) for question in questions for word in question.candidates]
    texts = list(dict.fromkeys(texts))
    vector = dict(zip(texts, model.encode(texts), strict=True))

    def directions(wanted: Sequence[str]) -> Vectors:
        return metrics.unit(np.stack([vector[text] for text in wanted]))

    scores = []
    for question in questions:
        pair, words, examples = question.pair, np.array(question.candidates), question.examples
        right, query = np.isin(words, pair.answers), directions([form.query(pair)])
        candidates = directions([form.candidate(pair, word) for word in question.candidates])
        offsets = directions([form.candidate(e, e.answers[0]) for e in examples])
        offsets -= directions([form.query(e) for e in examples])
        match = _best_rank(query @ candidates.T, right, ~right) <= TOP
        analogy = _best_rank((query + offsets) @ candidates.T, right, _analogy_negatives(question)) == 1
        scores.append([match.mean(), analogy.mean()])
    return np.array(scores), np.stack([vector[form.concept(pair)] for pair in pairs])


def _analogy_negatives(question: Question) -> Bool[np.ndarray, "examples candidates"]:
    """The wrong candidates, less each example's own two words, as is usual for 3CosAdd."""
    words = np.array(question.candidates)
    own = np.array([(example.word, example.answers[0]) for example in question.examples])
    return ~np.isin(words, question.pair.answers) & (own[..., None] != words).all(1)


def _best_rank(scores: Float[np.ndarray, "n candidates"], right: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    return metrics.rank(scores[:, right].max(1), scores, negatives)


def _by_chance(question: Question) -> tuple[float, float]:
    count, right = len(question.candidates), int(np.isin(question.candidates, question.pair.answers).sum())
    drawn = min(TOP, count)
    match = 1 - math.comb(count - right, drawn) / math.comb(count, drawn)
    return match, float(np.mean(right / (right + _analogy_negatives(question).sum(1))))


def _round_trip(
    model: Model, decode: Callable[[Vectors], list[str]], form: Form, pairs: Sequence[Pair]
) -> dict[str, Any]:
    references = [form.concept(pair) for pair in pairs]
    texts = decode(model.encode(references))
    has_four_words = max(len(text.split()) for text in references) >= 4  # or else BLEU is 0 for a perfect decoder
    return {
        "bleu": bleu(texts, references) if has_four_words else None,
        "bleu_1": bleu(texts, references, order=1),
        "rouge_l": rouge_l(texts, references),
        "word_kept": float(np.mean([contains(t.lower(), pair.word) for t, pair in zip(texts, pairs, strict=True)])),
        "samples": [{"truth": truth, "decoded": text} for truth, text in zip(references, texts, strict=True)],
    }


def _means(figures: Figures, groups: np.ndarray) -> dict[str, Any]:
    def within(chosen: np.ndarray | slice) -> dict[str, float]:
        return {metric: float(values[chosen].mean()) for metric, values in figures.items()}

    return {**within(slice(None)), "groups": {name: within(groups == name) for name in dict.fromkeys(groups.tolist())}}
