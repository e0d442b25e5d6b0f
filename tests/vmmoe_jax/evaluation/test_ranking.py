import numpy as np
import pytest

from data_prep.errors import UserError
from vmmoe_jax.evaluation import early_exit, ranking
from vmmoe_jax.evaluation.pool import DISTRACTORS, Pool
from vmmoe_jax.inference import products
from vmmoe_jax.metrics import unit


def pool_of(documents, width=6):
    """Each document is a list of text numbers, and a text always has the same vector."""
    rng = np.random.default_rng(0)
    texts, lengths = np.concatenate(documents), np.array([len(document) for document in documents])
    vectors = rng.normal(size=(texts.max() + 1, width)).astype(np.float32)[texts]
    return Pool(np.cumsum(lengths) - lengths, lengths, vectors, texts.astype(np.uint64), rng)


def ranks(pool, rows, scores):
    return np.rint(1 / ranking.ranking(pool, rows, scores, lambda block: block, who="it")["mrr"]).tolist()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("stride", [1, 3])
def test_ranks_equal_a_brute_force_loop(seed, stride, monkeypatch):
    monkeypatch.setattr(ranking, "BLOCK", 7)
    rng = np.random.default_rng(seed)
    documents = [rng.integers(30, size=length).tolist() for length in rng.integers(2, 25, size=9)]
    pool = pool_of(documents)
    texts = sorted({text for document in documents for text in document})
    scores = rng.integers(8, size=(len(pool.positions), len(texts))).astype(np.float32)  # few values, so many ties

    expected = []
    for document in documents:
        for t in range(1, len(document)):
            score = dict(zip(texts, scores[len(expected)], strict=True))
            negatives = set(texts) - set(document[: t + 1])
            expected.append(1 + sum(score[negative] >= score[document[t]] for negative in negatives))

    figures = ranking.ranking(pool, pool.positions[::stride], scores[::stride], lambda block: block, who="it")
    expected = np.array(expected[::stride])
    np.testing.assert_allclose(figures["mrr"], 1 / expected)
    for k in (1, 5, 10):
        np.testing.assert_array_equal(figures[f"recall_at_{k}"], expected <= k)


@pytest.mark.parametrize("bf16", [False, True])
def test_an_early_exit_keeps_the_top_ranks_exact_and_estimates_the_rest_without_bias(bf16, monkeypatch):
    monkeypatch.setattr(early_exit, "COLUMNS", 256)
    monkeypatch.setattr(early_exit, "_ROW_STEP", 1024)
    monkeypatch.setattr(products, "LARGE", 1 if bf16 else 10**9)
    monkeypatch.setattr(products, "has_bf16", lambda: True)
    rng = np.random.default_rng(0)
    pool = pool_of(list(rng.integers(700, size=(40, 50))), width=16)
    rows, keys = pool.positions, pool.directions.copy()
    keys[-100:] = keys[:100]  # other texts with the same vectors, which tie
    targets = pool.candidate[rows + 1]
    queries = keys[targets] + 1.5 * unit(rng.normal(size=(len(rows), 16)).astype(np.float32))
    left, right = (x.astype(products.rough_type(keys)).astype(np.float64) for x in (queries, keys))
    exact = ranking.ranking(pool, rows, np.float32(left @ right.T), lambda block: block, who="it")["mrr"]

    ranker, negatives = early_exit.EarlyExitRanker(keys), np.packbits(ranking.negatives_at(pool, rows), axis=1)
    np.testing.assert_allclose(ranker.reciprocal_ranks(queries, targets, negatives, len(keys))[0], exact, atol=2e-3)
    (estimates, found), top = ranker.reciprocal_ranks(queries, targets, negatives, 10), exact >= 1 / 10
    np.testing.assert_array_equal(estimates[top], exact[top])
    assert 0.2 < top.mean() < 0.8 and (found[~top] > 10).all() and (found < np.rint(1 / exact)).mean() > 0.1
    assert estimates[~top].mean() == pytest.approx(exact[~top].mean(), rel=0.05)


def test_equal_scores_put_the_target_last():
    pool = pool_of([[0, 1, 2], [3, 4, 5]])
    assert ranks(pool, pool.positions, np.zeros((4, 6), np.float32)) == [5, 4, 5, 4]


def test_a_target_that_was_already_read_stays_in_the_pool():
    pool = pool_of([[0, 1, 0], [2, 3, 4]])
    assert ranks(pool, np.array([1]), np.float32([[5, 9, 7, 0, 0]])) == [2]  # behind text 2, while text 1 is out


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_is_refused(bad):
    pool = pool_of([[0, 1, 2], [3, 4, 5]])
    scores = np.zeros((4, 6), np.float32)
    scores[3, 0] = bad
    with pytest.raises(UserError, match="not finite"):
        ranks(pool, pool.positions, scores)


def test_distractors_are_distinct_evenly_drawn_and_never_the_true_text():
    pool = pool_of([list(range(7))] * 1000)
    drawn = np.column_stack([pool.candidate, pool.distractors])
    assert (np.diff(np.sort(drawn)) > 0).all()
    shares = np.bincount(pool.distractors[pool.candidate == 3].ravel()) / 1000
    np.testing.assert_allclose(np.delete(shares, 3), DISTRACTORS / 6, atol=0.05)


def test_the_margin_is_the_cosine_less_that_of_the_nearest_distractor():
    pool = pool_of([[0, 1, 2], [3, 4]])  # with five texts, every other one is a distractor
    predictions = np.random.default_rng(1).normal(size=(3, 6)).astype(np.float32)
    figures = ranking.closeness(pool, pool.positions, predictions, who="it")
    for row, (prediction, target) in enumerate(zip(predictions, [1, 2, 4], strict=True)):
        cosines = pool.vectors @ prediction / np.linalg.norm(pool.vectors, axis=1) / np.linalg.norm(prediction)
        assert figures["cosine"][row] == pytest.approx(cosines[target], abs=1e-6)
        assert figures["margin"][row] == pytest.approx(cosines[target] - np.delete(cosines, target).max(), abs=1e-6)
