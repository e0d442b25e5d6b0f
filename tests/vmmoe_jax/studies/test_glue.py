from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import scale

from data_prep.document import Role
from data_prep.errors import UserError
from data_prep.tasks.glue import TASKS, Example, Splits
from tests.synthetic import HashEncoder
from vmmoe_jax.cli import glue
from vmmoe_jax.inference.model import Model
from vmmoe_jax.studies.glue import METRICS, study_glue
from vmmoe_jax.studies.probe import fit_probe

ENCODER = HashEncoder(width=8, max_tokens=4)


class Backbone:
    """Its hidden states are its inputs times `gain`."""

    def __init__(self, gain, encoder=ENCODER):
        self.gain, self.encoder, self.space, self.roles = gain, encoder, encoder.space, []

    def read_documents(self, documents, *, roles, keep):
        self.roles += [own.tolist() for own in roles]
        return SimpleNamespace(details={"hidden": self.gain * np.concatenate(documents)})


def splits(key, count=300):
    """The label can be read off the last text's vector."""
    texts = [(f"first {n}", f"last {n}")[-(len(TASKS[key].layouts[0]) - 1) :] for n in range(count)]
    vectors, classes = ENCODER.encode([own[-1] for own in texts]), len(TASKS[key].classes)
    labels = vectors[:, :classes].argmax(1) if classes else 2.5 + 2.5 * vectors[:, 0]
    examples = list(map(Example, texts, labels.tolist()))
    return Splits(examples[60:], examples[:60], 0)


def test_every_task_is_learnt_from_states_that_hold_its_label_and_from_no_others():
    result = study_glue({"keeps": Backbone(1), "forgets": Backbone(0)}, {k: splits(k) for k in TASKS}, max_train=200)
    for task in result["tasks"].values():
        assert (task["train"], task["dev"]) == (200, 60)
        assert task["models"]["keeps"] == task["vectors"]
        assert task["vectors"]["score"] == task["vectors"][task["metric"]] > 0.75
        assert task["models"]["forgets"]["score"] == task["constant"]["score"] < 0.75
    scores = [task["vectors"]["score"] for task in result["tasks"].values()]
    assert result["average"]["models"]["keeps"] == pytest.approx(sum(scores) / 7)


def test_dev_labels_change_no_guess():
    train, dev, _ = splits("sst2")
    flipped = [example._replace(label=1 - example.label) for example in dev]
    right, wrong = (
        study_glue({"model": Backbone(1)}, {"sst2": Splits(train, own, 0)}, max_train=None)["tasks"]["SST-2"]["vectors"]
        for own in (dev, flipped)
    )
    assert right["penalty"] == wrong["penalty"]
    assert right["accuracy"] + wrong["accuracy"] == pytest.approx(1)


def test_a_pair_is_a_prompt_and_a_response_and_a_long_text_is_split_not_cut():
    model, (train, _, _) = Backbone(1), splits("mrpc", 80)
    study_glue({"model": model}, {"mrpc": Splits(train, [Example(("a b c d e f", ""), 1)], 0)}, max_train=None)
    assert model.roles[0] == [Role.PROMPT, Role.RESPONSE]
    assert model.roles[-1] == [Role.PROMPT, Role.PROMPT, Role.RESPONSE]


def test_the_probe_is_ridge_regression_on_all_its_examples():
    rng = np.random.default_rng(0)
    features = rng.normal(3, [0.1, 1, 10], (5_000, 3))
    labels = features @ [5, 1, 0.1] + rng.normal(size=5_000)
    probe = fit_probe(features[:, None], labels, 0, METRICS["spearman"])
    reference = Ridge(alpha=probe.penalty * 5_000).fit(scale(features), labels)
    np.testing.assert_allclose(probe(features[:, None]), reference.predict(scale(features)))


def test_models_of_two_spaces_and_too_few_examples_are_refused():
    with pytest.raises(UserError, match="different spaces"):
        study_glue({"a": Backbone(1), "b": Backbone(1, HashEncoder())}, {"cola": splits("cola")}, max_train=None)
    with pytest.raises(UserError, match="CoLA needs at least 10"):
        study_glue({"a": Backbone(1)}, {"cola": splits("cola")}, max_train=9)


def test_the_command_probes_a_run(vmmoe, trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "encoder", HashEncoder())
    (tmp_path / "QNLI").mkdir()
    rows = "question\tsentence\tlabel\n" + "Why?\tBecause.\tentailment\nWhy?\tBananas.\tnot_entailment\n" * 8
    for split in ("train", "dev"):
        (tmp_path / f"QNLI/{split}.tsv").write_text(rows)
    result = vmmoe("glue", trained_run, "--glue", tmp_path)
    assert result["average"] == {"constant": 0.5, "vectors": 1, "models": {"run": 1}}
    assert "CoLA is left out: " in glue.render(result)
