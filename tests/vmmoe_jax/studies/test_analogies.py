import re

import numpy as np
import pytest

from data_prep.tasks.bats import OPENINGS, Pair
from tests.synthetic import HashEncoder
from tests.vmmoe_jax.evaluation.fakes import FakeModel, copy_last
from vmmoe_jax.cli import analogies
from vmmoe_jax.inference.model import Model
from vmmoe_jax.studies.analogies import FORMS, questions_of, study_analogies, without_giveaways


def relation(code, lines):
    pairs = map(str.split, lines)
    return [Pair(word, tuple(answers.split("/")), OPENINGS[code].format(word)) for word, answers in pairs]


class Reader(FakeModel):
    def __init__(self, embed):
        super().__init__(copy_last)
        self.embed, self.texts = embed, []

    def encode(self, texts):
        self.texts = list(texts)
        return np.array([self.embed(text) for text in texts])

    def read_documents(self, documents, keep):
        return super().read_documents(documents)


def noise(text):
    return HashEncoder(width=64).encode([text])[0]


def test_a_query_never_contains_its_answer():
    bats = {
        "I2": relation("I2", ["series series", "city cities", "body bodies"]),
        "E4": relation("E4", ["plato greek", "homer greek", "kant german/prussian", "bismarck prussian"]),
        "L6": relation("L6", ["whole part/piece", "door door/hinge", "house door", "x-ray ray/beam"]),
    }
    asked = questions_of({code: without_giveaways(pairs) for code, pairs in bats.items()}, None)
    questions = [question for own in asked.values() for question in own]
    assert {q.pair.word for q in questions} == {pair.word for own in bats.values() for pair in own} - {"series"}
    for question in questions:
        for form in FORMS.values():
            examples = [text for e in question.examples for text in (form.query(e), form.candidate(e, e.answers[0]))]
            given = re.findall(r"\w+", " ".join([form.query(question.pair), *examples]).lower())
            assert set(given).isdisjoint(question.pair.answers)
        assert question.pair.word not in question.candidates


def test_an_encoder_that_knows_nothing_scores_at_chance_in_both_forms():
    """A sum of word vectors would ace the sentences if only the right candidate shared the query's words."""
    bats = {code: relation(code, [f"{code}w{n} {code}a{n}".lower() for n in range(25)]) for code in ("L9", "E2", "I1")}
    model = Reader(lambda text: sum(map(noise, re.findall(r"\w+", text))))
    result = study_analogies(model, bats, lambda vectors: model.texts, questions=None, samples=5)
    assert result["chance"]["top_5"] == pytest.approx(5 / 25)
    assert result["chance"]["analogy"] == pytest.approx(1 / 24)
    for form in FORMS:
        assert result[form]["top_5"] < 0.4
        assert result[form]["analogy"] < 0.15


def test_a_regular_space_and_a_perfect_decoder_score_full_marks():
    bats = {"I1": relation("I1", [f"w{n} w{n}s" for n in range(12)])}
    model = Reader(lambda text: noise(text.removesuffix("s")) + text.endswith("s") * noise("plural"))
    result = study_analogies(model, bats, lambda vectors: model.texts, questions=8, samples=5)
    words = result["words"]
    assert (result["questions"], words["top_5"], words["analogy"], words["word_kept"]) == (8, 1, 1, 1)
    assert words["bleu"] is None
    assert [words["bleu_1"], words["rouge_l"], result["sentences"]["bleu"]] == pytest.approx([100] * 3)


def test_the_command_routes_both_forms_through_a_run(vmmoe, trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "encoder", HashEncoder())
    (tmp_path / "L9.txt").write_text("hot\tcold\nbig\tsmall\nup\tdown\nsame\tsame\n")
    result = vmmoe("analogies", trained_run, "--bats", tmp_path)
    assert (result["questions"], result["pairs_that_contain_their_answer"]) == (3, 1)
    assert all(np.log(2) - 1e-6 <= result[form]["entropy"] <= np.log(4) + 1e-6 for form in FORMS)  # top 2 of 4
    assert "retrieved from a bank" in " ".join(analogies.render(result).split())
