import numpy as np
import pytest

from vmmoe_jax.evaluation.ranking import METRICS, compare


def compared(model, baseline, positions):
    figures = dict.fromkeys(METRICS, model), dict.fromkeys(METRICS, baseline)
    return compare(*figures, np.array(positions), np.random.default_rng(0))["mrr"]


@pytest.mark.parametrize(("lead", "verdict"), [(0.01, "beats"), (0, "not_distinguishable"), (-0.01, "does_not_beat")])
def test_a_small_steady_lead_shows_through_noise_that_both_share(lead, verdict):
    baseline = np.random.default_rng(0).random(60)
    result = compared(baseline + lead, baseline, [3] * 20)
    assert result["verdict"] == verdict
    assert result["interval"] == pytest.approx([lead, lead])


def test_the_interval_is_as_wide_as_the_documents_warrant_however_long_they_are():
    leads = np.random.default_rng(0).normal(size=200)
    low, high = compared(np.repeat(leads, 50), np.zeros(10_000), [50] * 200)["interval"]
    assert high - low == pytest.approx(2 * 1.96 * leads.std() / 200**0.5, rel=0.1)


def test_a_long_document_weighs_by_its_positions():
    lengths = [1, 9] * 100
    result = compared(np.repeat([1.0, 0.0] * 100, lengths), np.zeros(1000), lengths)
    assert result["difference"] == pytest.approx(0.1)
    assert 0.05 < result["interval"][0] < 0.1 < result["interval"][1] < 0.15


def test_a_few_documents_give_no_interval():
    result = compared(np.ones(900), np.zeros(900), [100] * 9)
    assert result == {"difference": 1.0, "interval": None, "verdict": "too_few_documents"}
