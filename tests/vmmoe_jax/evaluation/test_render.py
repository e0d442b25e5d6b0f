from pathlib import Path

from tests.vmmoe_jax.evaluation.fakes import (
    ChosenSplits,
    FakeModel,
    copy_last,
    evaluate,
    oracle,
    rotations,
    three_splits,
    topics,
)
from vmmoe_jax.cli.evaluate import render
from vmmoe_jax.inference.stored import named


def test_the_text_has_one_table_of_scores_and_plain_verdicts_within_100_columns():
    dataset = ChosenSplits(
        prose=three_splits(topics), code=(rotations(50, 5), rotations(3, 6), []), unseen=(topics(2, 7), [], [])
    )
    result = evaluate({"copier": FakeModel(copy_last), "\x1b[2J" + "long" * 40: FakeModel(oracle)}, dataset)
    text = render(result)
    assert max(map(len, text.splitlines())) <= 100
    assert "\x1b" not in text
    assert text.count("R@10") == 1
    rows = [line.split() for line in text.splitlines()]
    assert ["ridge", *(f"{value:.3f}" for value in result["domains"]["code"]["baselines"]["ridge"].values())] in rows
    prose = " ".join(text.split())
    assert "prose: copier is worse than the best baseline" in prose
    assert "long beats the best baseline" in prose
    assert "too few documents for an interval" in prose
    assert "unseen is left out" in prose


def test_runs_that_share_a_folder_name_both_appear():
    assert list(named([Path("a/run"), Path("b/run"), Path("c/dense")])) == ["a/run", "b/run", "dense"]
    assert list(named([Path("/home/me/a/run"), Path("/srv/run")])) == ["a/run", "srv/run"]
