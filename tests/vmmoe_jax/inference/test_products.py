import numpy as np
import pytest

from vmmoe_jax.inference import products
from vmmoe_jax.inference.predictor import top_k
from vmmoe_jax.metrics import unit

TABLE = unit(np.random.default_rng(0).normal(size=(300, 64)).astype(np.float32))


@pytest.fixture(autouse=True)
def large_on_a_cpu_with_bf16(monkeypatch):
    monkeypatch.setattr(products, "LARGE", 1)
    monkeypatch.setattr(products, "has_bf16", lambda: True)


def error(table, **options):
    return np.abs(products.products_with(table, **options)(table[:9]) - table[:9] @ table.T).max()


def test_a_rough_product_is_near_numpys_and_keeps_ties():
    assert error(TABLE) < 1e-6 < error(TABLE, rough=True) < 2e-3
    scores = products.products_with(np.vstack([TABLE[:150]] * 2), rough=True)(TABLE[:9])
    np.testing.assert_array_equal(scores[:, :150], scores[:, 150:])


def test_vectors_that_nearly_coincide_are_not_rounded():
    assert error(unit(TABLE + 1), rough=True) < 1e-6


def test_a_rough_gram_matrix_is_near_numpys():
    np.testing.assert_allclose(products.rough_gram(TABLE[:, :62]), TABLE[:, :62].T @ TABLE[:, :62], atol=5e-3)


@pytest.mark.parametrize("columns", [5, 40, 203])
def test_top_k_finds_what_a_sort_finds(columns):
    scores = np.random.default_rng(0).normal(size=(50, columns)).astype(np.float32)
    np.testing.assert_array_equal(np.sort(top_k(scores, 5)), np.sort(np.argsort(scores)[:, -5:]))
