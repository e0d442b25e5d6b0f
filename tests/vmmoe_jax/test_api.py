import json
import subprocess
import sys

import numpy as np
import pytest

import vmmoe_jax as vm
from data_prep.errors import Incomplete
from tests.networks import LEAN
from tests.runs import contents
from tests.synthetic import HashEncoder

TEXTS = [f"Story {n} is about cats. They sleep all day. Then they eat." for n in range(40)]
X = np.random.default_rng(3).normal(size=(50, 16)).cumsum(0).astype(np.float32)


@pytest.fixture(scope="module")
def model(trained_run):
    return vm.load(str(trained_run))


def prepare(sources, out):
    return vm.prepare(sources, str(out), encoder=HashEncoder())


def test_texts_in_memory_give_what_their_file_gives(tmp_path):
    (file := tmp_path / "my tales.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    concepts = [[f"{sentence}." for sentence in text[:-1].split(". ")] for text in TEXTS]
    ways = TEXTS, iter(TEXTS), np.array(TEXTS), concepts, file, str(file), [str(file)], [f"a=jsonl:{file}"]
    first, *others = (prepare(way, tmp_path / str(number)) for number, way in enumerate(ways))
    assert (first.concepts, first.domains) == (120, ("texts",))
    for other in others:
        assert other.texts(range(other.concepts)) == first.texts(range(120))
        np.testing.assert_array_equal(other.documents.split, first.documents.split)


def test_texts_that_open_with_a_comment_are_no_pattern_but_a_pattern_with_a_space_is(tmp_path):
    assert prepare([f"/* A note. */ {text}" for text in TEXTS], tmp_path / "texts").domains == ("texts",)
    (folder := tmp_path / "my tales").mkdir()
    for number, text in enumerate(TEXTS):
        (folder / f"{number}.txt").write_text(text)
    assert prepare([f"{folder}/*.txt"], tmp_path / "files").concepts == 120


def test_a_dictionary_names_domains_and_other_texts_never_replace_a_domains_own(tmp_path):
    dogs = [text.replace("cats", "dogs") for text in TEXTS]
    assert prepare({"cats": TEXTS}, tmp_path).domains == ("cats",)
    assert prepare({"cats": TEXTS, "dogs": dogs}, tmp_path).domains == ("cats", "dogs")
    before = contents(tmp_path)
    with pytest.raises(vm.UserError, match="another source"):
        prepare({"cats": dogs[:20]}, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        ([*TEXTS, None], r"texts\[40\] is None"),
        (["absent.txt"], "absent"),
        ([], "at least one"),
        (set(TEXTS), "a list"),
        ([{"text": TEXTS[0]}], "not records"),
        ({"": TEXTS}, "domains' names"),
    ],
)
def test_what_is_no_source_is_named(tmp_path, sources, cause):
    with pytest.raises(vm.UserError, match=cause):
        prepare(sources, tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_evaluate_gives_what_the_command_prints_for_a_model_a_list_or_a_dictionary(vmmoe, model, trained_run, walks):
    printed = vmmoe("evaluate", trained_run, "--data", walks.path, "--rollouts", 0, "--split", "test")
    for given in (model, [str(trained_run)], {"run": model}):
        assert json.loads(json.dumps(vm.evaluate(given, walks, rollouts=0, split="test"))) == printed
    for options, cause in (({"split": "train"}, "validation or test"), ({"temprature": 1}, "unknown option")):
        with pytest.raises(vm.UserError, match=cause):
            vm.evaluate(model, walks, **options)


def test_a_late_failure_raises_and_keeps_the_figures(model, walks, tmp_path):
    with pytest.raises(Incomplete, match="absent") as caught:
        vm.evaluate(model, walks, rollouts=0, samples=2, judge=str(tmp_path / "absent"))
    assert caught.value.result["model"]["mrr"] > 0


def test_read_gives_each_layers_states_and_routing_past_the_window(model):
    read = model.read(X, domain="a")
    assert (read.layers.shape, read.hidden.shape, read.routing.usage.shape) == ((50, 1, 32), (50, 32), (50, 1, 4))
    assert set(read.heads) == {"mean", "rank", "sample"}
    chosen = np.sort(np.argsort(-read.routing.probabilities)[..., :2])
    np.testing.assert_array_equal(np.nonzero(read.routing.usage)[2].reshape(chosen.shape), chosen)
    scale = read.hidden / read.layers[:, -1] * np.sqrt(np.square(read.layers[:, -1]).mean(-1, keepdims=True))
    np.testing.assert_allclose(scale, np.broadcast_to(scale[0], scale.shape), rtol=1e-2)  # the final norm's


@pytest.mark.slow
def test_scanned_layers_and_muon_learn_and_the_model_exports_and_fine_tunes_unscanned(walks, tmp_path):
    settings = [*LEAN, "model.layers=2", "model.rank_head=false", "train.rows=8"]
    log, how = [], ["train.optimizer=muon", "train.scan_layers=true", "mesh.fsdp=2", "train.learning_rate=0.01"]
    model = vm.train("tiny", walks, tmp_path / "run", overrides=[*settings, *how], callbacks=[log.append])
    assert log[-1]["squared_loss"] < 0.8 * log[0]["squared_loss"]
    assert model.export(str(tmp_path / "bundle"), bank=5)["bank"] == 5
    np.testing.assert_array_equal(vm.load(tmp_path / "bundle").predict(X), model.predict(X))
    barely = [*settings, "train.steps=1", "train.learning_rate=1e-9"]
    tuned = vm.train("tiny", walks, tmp_path / "tuned", overrides=barely, init=model)
    np.testing.assert_allclose(tuned.predict(X), model.predict(X), atol=1e-3)


def test_importing_the_package_and_using_a_bundle_load_no_training_library(model, tmp_path):
    program = """import sys, vmmoe_jax as vm
assert not {"jax", "torch", "numpy"} & sys.modules.keys()
vm.load(sys.argv[1])
assert not {"grain", "orbax.checkpoint", "torch", "vmmoe_jax.training.step"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program, vm.export(model, tmp_path / "bundle")["bundle"]], check=True)
