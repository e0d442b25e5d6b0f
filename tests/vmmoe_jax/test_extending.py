"""Parts from outside the package: the examples of docs/extending.md as they stand, and one of each other kind."""

import re
import runpy
import shlex
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import vmmoe_jax as vm
from data_prep import registry as registries
from data_prep.document import Document, Passage
from data_prep.sources import SOURCES
from tests.networks import LEAN, batch, busy_weights, gradients_and_metrics, small_config, task_on
from tests.runs import results
from tests.synthetic import HashEncoder
from tests.vmmoe_jax.evaluation.fakes import ChosenSplits, FakeModel, copy_last, evaluate, rotations, three_splits
from vmmoe_jax import prng, registry
from vmmoe_jax.config import load_config

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
EXAMPLES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", PAGE, re.DOTALL))
PARTS = "my_head", "my_router", "my_optimizer"
BARE = "model.layers=1", "model.rank_head=false", "model.copy_path=false", *LEAN
BATCH = batch([[(0, 9)], [(20, 5)]], length=12)


def forget_plugins():
    for each in (SOURCES, *registry._BY_KIND.values()):
        each._parts = {name: each._parts[name] for name in each.built_in}
    for module in PARTS:
        sys.modules.pop(module, None)


@pytest.fixture(autouse=True)
def workplace(walks, tmp_path, monkeypatch):
    for name, code in EXAMPLES.items():
        (tmp_path / f"{name}.py").write_text(code)
    (tmp_path / "data").symlink_to(walks.path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget_plugins()


def test_the_pages_head_router_and_optimiser_train_resume_evaluate_export_and_load(vmmoe, walks, tmp_path):
    assert all(len(EXAMPLES[name].splitlines()) < 40 for name in PARTS)
    sys.path.append(str(tmp_path))
    ran, log = runpy.run_path("experiment.py"), results(Path("run"))
    assert log[-1]["shift/error"] < 0.7 * log[0]["shift/error"] and "validation/shift/loss" in log[-1]
    assert ran["shifts"].shape == (3,)

    Path("run/checkpoints/40").rename("lost")
    vm.train("tiny", "data", out="run", overrides=ran["parts"])
    assert results(Path("run")) == log

    forget_plugins()
    sys.path.pop()
    assert vmmoe("inspect", "run")["config"]["loss.shift"] == 2
    assert "--plugin" in vmmoe("export", "run", "--out", "bundle", fails=True)
    evaluated, _ = (vmmoe(*shlex.split(line)) for line in re.findall(r"^vmmoe (.*)", PAGE, re.MULTILINE))
    assert evaluated["model"]["cosine"] > evaluated["baselines"]["mean"]["cosine"]
    np.testing.assert_array_equal(vm.load("bundle").read(walks.vectors(0, 3)).heads["shift"], ran["shifts"])


def test_the_pages_callback_gets_every_line_of_the_log(monkeypatch):
    logged = {}
    tracker = SimpleNamespace(log=lambda metrics, step: logged.update({step: metrics}))
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda project: nullcontext(tracker)))
    runpy.run_path("tracked.py")
    assert list(logged) == [10, 20, 30, 40] and logged[40] == vm.inspect("tracked")["last"]


def test_a_loss_adds_its_weighted_term_and_one_of_the_wrong_shape_is_refused():
    @dataclass
    class Settings:
        size: float = vm.setting("loss.size", 1.0)

    @vm.register("loss", "length", settings=Settings)
    def length(outputs, targets, config):
        return config.read(Settings).size * jnp.square(outputs.hidden).mean(-1)

    vm.register("loss", "averaged")(lambda outputs, targets, config: outputs.hidden.mean())

    def run(*settings):
        task = task_on(small_config(*BARE, *settings))
        return gradients_and_metrics(task)(busy_weights(task.state_shapes.weights), BATCH)

    (plain, before), (gradients, after) = run(), run("loss.extra={length: 0.5}", "loss.size=3")
    assert after["length/loss"] > 1 and after["loss"] == pytest.approx(before["loss"] + 0.5 * after["length/loss"])
    assert np.abs(gradients["final_norm.scale"] - plain["final_norm.scale"]).max() > 0.1
    with pytest.raises(vm.UserError, match="'averaged' must give one loss for each position"):
        run("loss.extra={averaged: 1}")


def test_a_mixers_own_variables_are_carried_through_scan_remat_and_accumulation():
    @vm.register("mixer", "counting")
    class Counting(nnx.Module):
        def __init__(self, config, *, rngs):
            self.read, self.out = nnx.BatchStat(jnp.zeros(())), nnx.Linear(16, 16, rngs=rngs)

        def __call__(self, x, inputs, mask, cache):
            self.read[...] += inputs.real.sum()
            return self.out(x), cache

    how = "train.scan_layers=true", "train.remat=true", "train.accumulate=2"
    task = task_on(small_config(*BARE, *how, "model.layers=2", "model.mixers=[counting]"))
    _, _, variables = jax.jit(lambda: task.gradients(task.model_def.init(0), BATCH, prng.key(0)))()
    assert variables["blocks.0.mixer.read"].tolist() == [14, 14]


def test_a_baseline_is_tuned_and_can_be_the_one_to_beat():
    @vm.register("baseline", "rolled")
    class Rolled:
        grid = tuple({"shift": shift} for shift in range(3))

        def __init__(self, training):
            assert len(training.starts) == 100

        def predict(self, contexts, setting):
            return np.roll(contexts.vectors[contexts.rows], setting["shift"], axis=1)

    section = evaluate({"it": FakeModel(copy_last)}, ChosenSplits(a=three_splits(rotations)))["domains"]["a"]
    assert section["settings"]["rolled"]["cosine"]["shift"] == 1
    assert section["best_baseline_names"]["cosine"] == ["rolled"]


def test_a_source_and_a_decoder_are_chosen_by_name(trained_run):
    @vm.register("source", "counted")
    class Counted:
        name = "numbers"

        def __init__(self, location, options):
            self.fingerprint, self.size = lambda: location, lambda: 20 * int(location)
            self.documents = lambda: (Document((Passage(f"It is {n}. Go on."),), "") for n in range(int(location)))

    @vm.register("decoder", "constant")
    def constant(request):
        return SimpleNamespace(decode=lambda vectors: [request.argument] * len(vectors))

    assert vm.prepare("counted:30", "counted", encoder=HashEncoder()).summary()["domains"]["numbers"]["documents"] == 30
    assert vm.load(trained_run).decode(np.ones((2, 16)), "constant:Yes.") == ["Yes.", "Yes."]


def test_an_installed_entry_point_registers_its_parts(tmp_path):
    (about := tmp_path / "mine-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[vmmoe.plugins]\nmine = my_router\n")
    with pytest.raises(vm.UserError, match="no router is registered as 'sigmoid'"):
        load_config("tiny", ["model.router=sigmoid"])
    sys.path.append(str(tmp_path))
    registries._import_installed_plugins.cache_clear()
    assert load_config("tiny", ["model.router=sigmoid"]).model.router == "sigmoid"


def test_a_name_has_one_owner_and_a_missing_plugin_is_named(vmmoe):
    for kind, name, cause in (("head", "rank", "already"), ("source", "vectors", "already"), ("haed", "it", "kinds")):
        with pytest.raises(vm.UserError, match=cause):
            vm.register(kind, name)(dict)
    assert "absent" in vmmoe("inspect", "data", "--plugin", "absent", fails=True)
