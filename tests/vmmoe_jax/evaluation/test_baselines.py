import numpy as np
import pytest

from data_prep.splits import Split
from tests.vmmoe_jax.evaluation.fakes import WIDTH, ChosenSplits, topics
from vmmoe_jax.evaluation import baselines
from vmmoe_jax.evaluation.pool import documents_of


def slow_average(document, decay):
    return np.array(
        [np.average(document[: t + 1], axis=0, weights=decay ** np.arange(t, -1, -1)) for t in range(len(document))]
    )


@pytest.mark.parametrize("decay", [0.0, 0.5, 0.97])
def test_a_moving_average_reads_only_its_own_document_so_far(decay):
    lengths = np.array([3, 1, 40, 2])
    documents = [np.random.default_rng(n).normal(size=(n, 4)).astype(np.float32) for n in lengths]
    expected = np.concatenate([slow_average(document, decay) for document in documents])
    np.testing.assert_allclose(baselines.moving_average(np.concatenate(documents), lengths, decay), expected, atol=1e-5)


def test_streamed_ridge_equals_a_direct_fit_to_whitened_vectors(monkeypatch):
    monkeypatch.setattr(baselines, "CONCEPTS_AT_ONCE", 50)
    documents = [np.float16(5 + document * np.arange(1, WIDTH + 1)).astype(float) for document in topics(40, 0)]
    dataset = ChosenSplits(a=(documents, [], []))
    whitening = dataset.statistics.whitening(0.1)
    moments = baselines.sample_moments(dataset, *documents_of(dataset, Split.TRAIN, 0), np.random.default_rng(0))
    ((weights, bias),) = moments.ridge(whitening, [0.3])

    def features(space):
        return np.hstack(
            [np.vstack([slow_average(d, decay)[:-1] for d in documents]) @ space for decay in baselines.FEATURE_DECAYS]
        )

    x, y = features(whitening), np.vstack([document[1:] for document in documents])
    x -= x.mean(0)
    direct = np.linalg.solve(x.T @ x + 0.3 * len(x) * x.var(0).mean() * np.eye(x.shape[1]), x.T @ y)
    np.testing.assert_allclose(features(np.eye(WIDTH)) @ weights + bias, x @ direct + y.mean(0), atol=1e-3)


def test_the_fit_reads_a_bounded_sample_even_of_one_long_document(monkeypatch):
    monkeypatch.setattr(baselines, "SAMPLE_CONCEPTS", 1_000)
    dataset = ChosenSplits(a=(topics(1, 0, length=5_000), [], []))
    baselines.sample_moments(dataset, *documents_of(dataset, Split.TRAIN, 0), np.random.default_rng(0))
    assert 1_000 - baselines.WINDOW < dataset.concepts_read <= 1_000
