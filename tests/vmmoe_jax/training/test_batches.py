import gc
from collections import Counter
from functools import partial
from itertools import pairwise

import jax
import numpy as np
import pytest

from data_prep.document import Role
from data_prep.errors import UserError
from data_prep.shards import VECTORS
from data_prep.splits import Split
from vmmoe_jax.config import load_config
from vmmoe_jax.training.batches import Batches, Mixture, stage_at
from vmmoe_jax.training.buffers import recycled
from vmmoe_jax.training.streams import BlockShuffle, GlobalShuffle, InMemory, Line

BUFFERED = "train.shuffle_buffer=1000", "train.rows=16"  # two lanes, and a third of the data in a buffer
either_shuffle = pytest.mark.parametrize("shuffle", [(), BUFFERED], ids=["global", "buffered"])


def batches(dataset, *overrides, split=Split.TRAIN, **options):
    return Batches(dataset, load_config("tiny", overrides), split=split, tags=dataset.domains, **options)


def pairs(dataset, split):
    """Each concept's bytes, with the next concept's bytes and the document's domain."""
    documents, found = dataset.documents, {}
    for index in np.flatnonzero(documents.split == split):
        vectors = dataset.vectors(documents.start[index], documents.length[index])
        found |= {a.tobytes(): (b.tobytes(), documents.domain[index]) for a, b in pairwise(vectors)}
    return found


@pytest.fixture
def reads(walks, monkeypatch):
    """The ids of each buffer's vectors."""
    asked, requests = [], walks.requests

    def noted(out, column, ids):
        asked.extend([ids] * (column == VECTORS))
        return requests(out, column, ids)

    monkeypatch.setattr(walks, "requests", noted)
    return asked


def concepts_in(reads):
    return sum(map(len, reads))


@pytest.mark.parametrize(
    "kind",
    [GlobalShuffle, InMemory, *(partial(BlockShuffle, lanes=lanes, capacity=150) for lanes in (1, 3, 40))],
)
def test_an_epoch_meets_every_pair_once_in_full_rows_and_a_new_order(walks, kind):
    starts, lengths = walks.documents.start[:30:2], walks.documents.length[:30:2]
    stream = kind(walks, Line(starts, lengths - 1), domain=0, row_length=16, seed=0)
    orders = []
    for epoch in range(2):
        rows = [stream.row(epoch * stream.rows_per_epoch + row) for row in range(stream.rows_per_epoch)]
        assert sum(sum(size for _, size in row) != 16 for _, row in rows) <= 1
        orders.append([h for buffer, row in rows for at, size in row for h in buffer["hashes"][at + 1 : at + 1 + size]])
        assert sorted(orders[-1]) == sorted(walks.text_hashes(starts + 1, lengths - 1))
    assert orders[0] != orders[1]


@pytest.mark.parametrize("shuffle", [(), (*BUFFERED, "train.rows=24")])
def test_an_epoch_of_batches_meets_every_pair_and_hardly_any_twice(walks, shuffle):
    source = batches(walks, *shuffle, "model.endings=false")
    served = list(source.prefetched(0, int(source.steps_per_epoch) + 2))
    seen = Counter(vector.tobytes() for batch in served for vector in batch.inputs.vectors[batch.loss_mask])
    assert seen.keys() == pairs(walks, Split.TRAIN).keys() and max(seen.values()) == 2


@pytest.mark.parametrize(("split", "shuffle"), [(Split.TRAIN, ()), (Split.TRAIN, BUFFERED), (Split.VALIDATION, ())])
def test_targets_follow_their_inputs_and_nothing_comes_from_another_split(walks, split, shuffle):
    known, batch = pairs(walks, split), batches(walks, *shuffle, split=split).at(3)
    real = batch.loss_mask
    for vector, target, tag in zip(
        *(a[real] for a in (batch.inputs.vectors, batch.targets, batch.inputs.domain)), strict=True
    ):
        next_concept, domain = known[vector.tobytes()]
        assert target.tobytes() == next_concept and tag in (domain, -1)
    assert {vector.tobytes() for vector in np.concatenate(batch.negatives)} <= {target for target, _ in known.values()}
    assert (batch.inputs.domain[real] == -1).any() == (split == Split.TRAIN)


@either_shuffle
def test_a_batch_depends_only_on_data_seed_and_step(walks, shuffle):
    walked = list(batches(walks, *shuffle).prefetched(0, 20))[-1]
    jax.tree.map(np.testing.assert_array_equal, batches(walks, *shuffle).at(19), walked)
    assert not np.array_equal(batches(walks, *shuffle, "train.seed=1").at(19).inputs.vectors, walked.inputs.vectors)


@pytest.mark.parametrize(("split", "shuffle"), [(Split.TRAIN, ()), (Split.TRAIN, BUFFERED), (Split.VALIDATION, ())])
@pytest.mark.parametrize(("negatives", "own"), [(64, slice(24, 40)), (63, slice(None))])
def test_a_process_reads_its_own_part_of_the_same_batch(walks, split, shuffle, negatives, own):
    source = partial(batches, walks, *shuffle, "train.rows=16", f"loss.negatives={negatives}", split=split)
    whole, part = source().at(5), source(share=range(6, 10)).at(5)
    jax.tree.map(lambda ours, all_rows: np.testing.assert_array_equal(ours, all_rows[6:10]), part[:6], whole[:6])
    jax.tree.map(lambda ours, pools: np.testing.assert_array_equal(ours, pools[:, own]), part[6:], whole[6:])


def test_a_host_reads_its_share_of_large_data_in_stored_order(walks, reads):
    totals = []
    for share in (range(32), range(8)):
        reads.clear()
        source = batches(walks, *BUFFERED, "train.rows=32", "train.row_length=8", share=share)
        served = sum(source.at(step).inputs.real.sum() for step in range(10))
        totals.append(concepts_in(reads))
        assert served < totals[-1] < 2 * served and all((np.diff(ids) >= 0).all() for ids in reads)
    assert totals[1] < 0.3 * totals[0]


def test_each_buffer_of_sorted_data_is_spread_over_all_of_it(walks, reads, monkeypatch):
    monkeypatch.setattr("vmmoe_jax.training.streams.BLOCK", 16)
    documents = walks.documents
    line = Line(documents.start, documents.length - 1)
    for seed in range(5):
        reads.clear()
        stream = BlockShuffle(walks, line, domain=0, row_length=8, seed=seed, lanes=1, capacity=line.total // 4)
        stream.row(0)
        eighths = np.bincount(reads[0] * 8 // walks.concepts)
        assert eighths == pytest.approx([eighths.mean()] * 8, rel=0.3)


def test_negatives_come_from_another_part_of_large_data_than_the_rows(walks):
    batch = batches(walks, *BUFFERED, "train.row_length=8").at(12)
    assert not np.isin(batch.negative_hash, batch.target_hash[batch.loss_mask]).any()


def test_small_data_is_read_once(walks, reads):
    source, documents = batches(walks), walks.documents
    list(source.prefetched(0, 20))
    assert concepts_in(reads) == documents.length[documents.split == Split.TRAIN].sum()


def test_validation_reads_only_its_batches_once_and_the_buffer_does_not_change_them(walks, reads):
    source = batches(walks, "train.shuffle_buffer=200", "train.row_length=4", split=Split.VALIDATION)
    first, _ = source.at(0), source.at(0)
    assert concepts_in(reads) <= 2 * first.inputs.real.sum() + first.negative_hash.size
    same = batches(walks, "train.row_length=4", split=Split.VALIDATION).at(0)
    jax.tree.map(np.testing.assert_array_equal, first, same)


def test_a_mixture_keeps_its_proportions_over_any_run_of_turns():
    mixture = Mixture([5.0, 0.2, 2.8])
    turns = [mixture.stream(turn) for turn in range(10**12, 10**12 + 80)]
    assert np.bincount(turns) == pytest.approx([50, 2, 28], abs=1)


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
@either_shuffle
def test_domain_weights_set_each_domains_share_of_the_rows(walks, weights, share, shuffle):
    source = batches(walks, *shuffle, f"train.domain_weights={weights}", "train.tag_dropout=0")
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


@either_shuffle
def test_only_a_documents_last_concept_closes_it(walks, shuffle):
    known, batch = pairs(walks, Split.TRAIN), batches(walks, *shuffle).at(1)
    closes, targets = (array[batch.loss_mask] for array in (batch.is_last, batch.targets))
    assert closes.any() and closes.tolist() == [target.tobytes() not in known for target in targets]


@either_shuffle
def test_a_rows_negatives_are_mostly_of_its_own_domain(walks, shuffle):
    domain_of, batch = dict(pairs(walks, Split.TRAIN).values()), batches(walks, *shuffle, "train.tag_dropout=0").at(0)
    for pool, domain in zip(batch.pool, batch.inputs.domain[:, 0], strict=True):
        assert np.mean([domain_of[vector.tobytes()] == domain for vector in batch.negatives[pool]]) > 0.85


def test_memory_is_recycled_only_when_no_view_and_no_device_array_uses_it():
    first = recycled((1024, 1024), np.float32)
    first[:], place = 1, first.ctypes.data
    users = [first[5:7].T, jax.device_put(first)]
    del first
    while users:
        recycled((1024, 1024), np.float32)[:] = 2
        assert all((np.asarray(user) == 1).all() for user in users)
        del users[0]
    gc.collect()  # JAX lets go of a host array at a collection
    assert place in [array.ctypes.data for array in [recycled((1024, 1024), np.float32) for _ in range(9)]]
