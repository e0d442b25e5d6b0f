"""Four domains, each with its own region of the space and its own rule for the next concept. No tags are given."""

import jax
import numpy as np
import pytest

from data_prep.splits import Split
from tests.networks import task_on
from tests.synthetic import write_dataset
from vmmoe_jax.config import load_config
from vmmoe_jax.evaluation.summary import expert_figures
from vmmoe_jax.metrics import computed, cosine
from vmmoe_jax.model.network import normaliser_weights
from vmmoe_jax.training.batches import Batches

pytestmark = pytest.mark.slow

PLAIN = (
    "model.copy_path=false model.rank_head=false model.sample_head=false model.endings=false train.tag_dropout=1 "
    "train.dropout=0 train.steps=300 train.row_length=16 train.learning_rate=1e-2 loss.squared=1"
)
MOE = "model.experts=8 model.clusters=4 model.expert_width=4"
DENSE = "model.experts=1 model.expert_width=11"  # as wide as two experts and their router


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    rng, documents = np.random.default_rng(0), {}
    for number, name in enumerate("abcd"):
        turn, home = np.linalg.qr(rng.normal(size=(12, 12)))[0], np.tile(3 * np.eye(4)[number], (300, 9, 1))
        walks = [rng.normal(size=(300, 12))]
        for _ in range(8):
            walks.append(0.95 * walks[-1] @ turn + 0.3 * rng.normal(size=(300, 12)))
        documents[name] = list(np.concatenate([home, np.stack(walks, axis=1)], axis=-1))
    return write_dataset(tmp_path_factory.mktemp("mixture") / "data", documents)


def trained(data, settings, spoil=lambda weights: {}):
    """The network's definition, its weights, and each step's averages."""
    config = load_config("tiny", f"{PLAIN} {settings}".split())
    task = task_on(config, vector_width=16, domains=4)
    model_def, batches = task.model_def, Batches(data, config, split=Split.TRAIN, tags=data.domains)
    given = normaliser_weights(data.statistics, config.model)
    state, history = task.init(given | spoil(model_def.shapes), 0, 0), []
    for step in range(config.train.steps):
        state, metrics = task.train_step(state, batches.at(step), 0, task.schedule)
        history.append(computed(jax.device_get(metrics)))
    return model_def, state.weights, history


def held_out(data, model_def, weights):
    batch = Batches(data, load_config("tiny", ["train.rows=24"]), split=Split.VALIDATION, tags=data.domains).at(0)
    untagged = batch.inputs._replace(domain=np.full_like(batch.inputs.domain, -1))
    outputs = jax.device_get(jax.jit(lambda: model_def.merge(weights)(untagged)[0])())
    usages = [outputs.routing.usage[batch.inputs.real & (batch.inputs.domain == domain)] for domain in range(4)]
    closeness = cosine(outputs.predictions, batch.targets.astype(np.float32))[batch.inputs.real].mean()
    return closeness, expert_figures(usages, model_def.config.model.cluster_of_expert)


def test_experts_beat_the_dense_model_and_their_clusters_follow_the_domains(mixture):
    moe, dense = (trained(mixture, settings)[:2] for settings in (MOE, DENSE))
    assert moe[0].active_parameters() <= dense[0].active_parameters()
    (closeness, experts), (dense_closeness, _) = held_out(mixture, *moe), held_out(mixture, *dense)
    assert closeness > dense_closeness + 0.01
    # Over ten seeds this is 0.56 to 1.04 of a possible 1.39, and 0.07 to 0.23 before training.
    assert experts["domain_cluster_information"] > 0.45 and experts["dead"] == 0


def test_the_diversity_loss_lifts_a_collapsed_router_back_to_its_target(mixture):
    def collapse(shapes):
        """Every input gets one large part in common, which the first expert alone answers."""
        scores = np.zeros(shapes["blocks.0.moe.router.scores.kernel"].shape, np.float32)
        scores[:, 0] = 0.2
        return {"blocks.0.moe.router.scores.kernel": scores, "segment": np.full(shapes["segment"].shape, 4, np.float32)}

    def shortfalls(weight):
        alone = (
            f"model.experts=8 loss.balance=0 loss.clustering=0 loss.squared=0 train.steps=100 loss.diversity={weight}"
        )
        return [float(step["diversity_loss"]) for step in trained(mixture, alone, collapse)[2]]

    lifted, left = shortfalls(0.01), shortfalls(0)
    assert lifted[0] > 1 and lifted[-1] < 0.01 and left[-1] > 1
