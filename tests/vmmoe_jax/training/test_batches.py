from itertools import pairwise

import jax
import numpy as np
import pytest

from data_prep.document import Role
from data_prep.errors import UserError
from data_prep.splits import Split
from vmmoe_jax.config import load_config
from vmmoe_jax.training.batches import Batches, RowStream, stage_at


def batches(dataset, *overrides, split=Split.TRAIN, **options):
    return Batches(dataset, load_config("tiny", overrides), split=split, tags=dataset.domains, **options)


def pairs(dataset, split):
    """Each concept's bytes, with the next concept's bytes and the document's domain."""
    documents, found = dataset.documents, {}
    for index in np.flatnonzero(documents.split == split):
        vectors = dataset.vectors(documents.start[index], documents.length[index])
        found |= {a.tobytes(): (b.tobytes(), documents.domain[index]) for a, b in pairwise(vectors)}
    return found


def test_an_epoch_meets_every_pair_once_in_full_rows_and_a_new_order():
    lengths = np.random.default_rng(0).integers(2, 90, 40)
    starts = np.cumsum(lengths) - lengths
    stream = RowStream(starts, lengths, domain=0, row_length=16, seed=0)
    orders = []
    for epoch in range(2):
        rows = [stream[epoch * stream.rows_per_epoch + row] for row in range(stream.rows_per_epoch)]
        assert sum(sum(stretch.length for stretch in row) != 16 for row in rows) <= 1
        orders.append([i for row in rows for start, length, *_ in row for i in range(start, start + length)])
        assert sorted(orders[-1]) == sorted(set(range(lengths.sum())) - set(starts + lengths - 1))
    assert orders[0] != orders[1]


@pytest.mark.parametrize("split", [Split.TRAIN, Split.VALIDATION])
def test_targets_follow_their_inputs_and_nothing_comes_from_another_split(walks, split):
    known, batch = pairs(walks, split), batches(walks, split=split).at(3)
    real = batch.loss_mask
    for vector, target, tag in zip(
        *(a[real] for a in (batch.inputs.vectors, batch.targets, batch.inputs.domain)), strict=True
    ):
        next_concept, domain = known[vector.tobytes()]
        assert target.tobytes() == next_concept and tag in (domain, -1)
    assert {vector.tobytes() for vector in np.concatenate(batch.negatives)} <= {target for target, _ in known.values()}
    assert (batch.inputs.domain[real] == -1).any() == (split == Split.TRAIN)


def test_a_batch_depends_only_on_data_seed_and_step(walks):
    walked = list(batches(walks).prefetched(0, 30))[-1]
    jax.tree.map(np.testing.assert_array_equal, batches(walks).at(29), walked)
    assert not np.array_equal(batches(walks, "train.seed=1").at(29).inputs.vectors, walked.inputs.vectors)


def test_a_process_reads_its_own_rows_of_the_same_batch(walks):
    whole, part = batches(walks).at(5), batches(walks, share=[2, 3]).at(5)
    jax.tree.map(lambda ours, all_rows: np.testing.assert_array_equal(ours, all_rows[2:4]), part[:6], whole[:6])
    jax.tree.map(np.testing.assert_array_equal, part[6:], whole[6:])


def test_windows_grow_with_the_curriculum_while_the_shapes_stay(walks):
    source = batches(
        walks, "curriculum.windows=[[2,4],[8],[16]]", "curriculum.switch_at=[0.25,0.5]", "model.endings=false"
    )
    seen = [source.at(step) for step in (9, 10, 20)]
    assert [batch.inputs.position.max() + 1 for batch in seen] == [4, 8, 16]
    assert len({str(jax.tree.map(np.shape, batch)) for batch in seen}) == 1


def test_the_curriculum_can_switch_by_epoch():
    config = load_config("tiny", ["curriculum.unit=epoch", "curriculum.switch_at=[5,10]"])
    assert [stage_at(step, config, steps_per_epoch=7) for step in (34, 35, 69, 70)] == [0, 1, 1, 2]


@pytest.mark.parametrize(("weights", "share"), [("{a: 3, b: 1}", 0.75), ("{a: 0, b: 1}", 0.0)])
def test_domain_weights_set_each_domains_share_of_the_rows(walks, weights, share):
    source = batches(walks, f"train.domain_weights={weights}", "train.tag_dropout=0")
    assert np.mean([source.at(step).inputs.domain[:, 0] == 0 for step in range(10)]) == pytest.approx(share, abs=0.02)


def test_domain_weights_must_name_every_domain(walks):
    with pytest.raises(UserError, match="each of a, b"):
        batches(walks, "train.domain_weights={a: 1, c: 1}")


def test_a_given_ending_is_the_concept_after_its_windows_last_target_and_never_a_target(walks):
    known, batch = pairs(walks, Split.TRAIN), batches(walks, "train.ending_share=0.9").at(0)
    rows, fronts = batch.inputs, np.argwhere(batch.inputs.role == Role.ENDING)
    assert len(fronts) > 8 and not batch.loss_mask[tuple(fronts.T)].any()
    for row, front in fronts:
        window = (rows.sequence_id[row] == rows.sequence_id[row, front]) & batch.loss_mask[row]
        targets, ending = [target.tobytes() for target in batch.targets[row, window]], rows.vectors[row, front]
        assert known[targets[-1]][0] == ending.tobytes() and ending.tobytes() not in targets
        assert rows.remaining[row, window].tolist() == list(range(len(targets), 0, -1))


def test_only_a_documents_last_concept_closes_it(walks):
    known, batch = pairs(walks, Split.TRAIN), batches(walks).at(1)
    closes, targets = (array[batch.loss_mask] for array in (batch.is_last, batch.targets))
    assert closes.any() and closes.tolist() == [target.tobytes() not in known for target in targets]


def test_a_rows_negatives_are_mostly_of_its_own_domain(walks):
    domain_of, batch = dict(pairs(walks, Split.TRAIN).values()), batches(walks, "train.tag_dropout=0").at(0)
    for pool, domain in zip(batch.pool, batch.inputs.domain[:, 0], strict=True):
        assert np.mean([domain_of[vector.tobytes()] == domain for vector in batch.negatives[pool]]) > 0.85
