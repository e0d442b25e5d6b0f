import numpy as np
import pytest

from tests.synthetic import HashEncoder
from tests.vmmoe_jax.evaluation.fakes import FakeModel, copy_last, evaluate, oracle
from vmmoe_jax.decoders.nearest import DatasetBank
from vmmoe_jax.evaluation.held_out import HeldOut
from vmmoe_jax.evaluation.judge import auc
from vmmoe_jax.evaluation.summary import rank_and_sample
from vmmoe_jax.evaluation.text_scores import by_decoding, by_retrieval, decode_sample, text_scores
from vmmoe_jax.metrics import cosine


@pytest.fixture(scope="module")
def models(walks):
    predictors = {"oracle": oracle, "copier": copy_last, "first": lambda document: 0 * document + document[0]}
    return {name: FakeModel(predict, walks.space) for name, predict in predictors.items()}


@pytest.fixture(scope="module")
def everything(walks, models):
    return rank_and_sample(models, HeldOut(walks, walks), samples=10**6)


def test_a_smaller_sample_is_the_opening_of_a_larger_one_and_changes_no_figure(walks, models, everything):
    result, whole = everything
    few = rank_and_sample(models, HeldOut(walks, walks), samples=30)[1].positions
    assert len({position.reference for position in whole.positions}) == result["positions"]
    assert [position.reference for position in few] == [position.reference for position in whole.positions[:30]]
    assert {position.domain for position in few} == {"a", "b"}
    assert result == evaluate(models, walks)


def test_with_a_perfect_decoder_an_oracle_is_the_ceiling_and_a_copier_the_floor(walks, everything):
    result, sample = everything
    text = text_scores(sample, decode_sample(sample, by_retrieval(DatasetBank(walks))))
    best = {"bleu": 100, "rouge_l": 100, "l2": 0, "round_trip_l2": 0}
    best |= dict.fromkeys(("cosine", "round_trip_cosine", "contrastive_accuracy", "paraphrasing"), 1)
    assert {key: text[key] for key in best} == text["models"]["oracle"] == pytest.approx(best)
    assert text["ceiling"] == pytest.approx(best)
    assert text["floor"] == pytest.approx(text["models"]["copier"])
    assert text["floor"]["cosine"] == pytest.approx(result["models"]["copier"]["cosine"], abs=1e-5)
    assert text["floor"]["rouge_l"] < 100 and text["floor"]["paraphrasing"] > 1


def test_each_position_holds_what_the_definitions_give(walks, everything):
    positions = everything[1].positions
    texts = walks.texts(np.arange(walks.concepts))
    vectors = walks.vectors(0, walks.concepts).astype(np.float64)
    for position in positions[:40]:
        target = texts.index(position.reference)
        first = target - int(position.reference.split()[1])
        assert position.context == texts[max(first, target - 8) : target]
        own = [other for other in positions if other.domain == position.domain]
        pool = {texts.index(text) for other in own for text in (other.reference, other.context[0])}
        assert texts.index(position.shuffled) in pool - {target}
        neighbours = {i for i in (target - 1, target, target + 1) if texts[i][-12:] == position.reference[-12:]}
        distances = np.linalg.norm(vectors - vectors[first], axis=1)  # the third model predicts the first concept
        further = distances[sorted(pool - neighbours)] > distances[target]
        assert position.contrastive_accuracy[2] == pytest.approx(further.mean())
        assert position.context_cosine[3] == pytest.approx(cosine(vectors[first:target], vectors[target]).max())


def test_recall_by_context_and_the_entropy_histogram_cover_everything_once(everything):
    result = everything[0]
    bands = result["recall_by_context"]
    assert [band["context"] for band in bands[:4]] == [[1, 1], [2, 2], [3, 4], [5, 8]]
    assert bands[0]["positions"] == result["documents"] == sum(result["experts"]["entropy_histogram"])
    recalled = sum(band["positions"] * band["models"]["first"] for band in bands)
    assert recalled / result["positions"] == pytest.approx(result["models"]["first"]["recall_at_10"])
    assert bands[0]["models"]["first"] > bands[-1]["models"]["first"]


def test_a_decoder_that_runs_on_or_says_nothing_is_still_scored():
    encoder = HashEncoder(max_tokens=3)
    written = ["a b c d e", "a b", ""]
    texts, again = by_decoding(lambda _: written, encoder)(np.ones((3, 16)))
    assert texts == written
    np.testing.assert_array_equal(again, encoder.encode(["a b c ", "a b", ""]))


def test_auc_counts_a_tie_as_half():
    assert (auc([3, 3], [3, 3]), auc([4, 5], [1, 2]), auc([1, 3], [2, 3])) == (0.5, 1, 0.375)
