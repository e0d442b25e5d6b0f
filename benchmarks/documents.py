"""Training on real documents: against the peer in each layout, and `train` from disk against its own bare step."""

import argparse
import functools
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks import peer
from benchmarks.step import RANKING_HEADS, on_devices, stepper, task_for
from benchmarks.timing import race, show
from data_prep.dataset import Dataset
from data_prep.encoder import batches_by_length
from data_prep.splits import Split
from vmmoe_jax.config import Config, load_config
from vmmoe_jax.training.batches import Batches
from vmmoe_jax.training.loop import train

STRETCH = 5  # steps
ALL_HEADS = [*RANKING_HEADS, *(f"model.{part}=true" for part in ("reranker", "sample_head", "endings"))]


def padded_examples(dataset: Dataset, config: Config, count: int, *, bucketed: bool) -> list[peer.Example]:
    """A window a row, padded to the batch's longest. Documents are cut only where they exceed a row.

    Bucketed batches have windows of like length, and as many of them as fill `train.rows` whole rows.
    """
    documents, length, rng = dataset.documents, config.train.row_length, np.random.default_rng(0)
    training = documents.split == Split.TRAIN
    windows = rng.permutation(
        [
            (start + offset, min(length, size - 1 - offset))
            for start, size in zip(documents.start[training], documents.length[training], strict=True)
            for offset in range(0, size - 1, length)
        ]
    )
    groups = np.arange(len(windows) // config.train.rows * config.train.rows).reshape(-1, config.train.rows).tolist()
    if bucketed:
        groups = list(batches_by_length(windows[:, 1], config.train.rows * length))
    examples: list[peer.Example] = []
    for drawn in (windows[groups[number]] for number in rng.choice(len(groups), count, replace=False)):
        longest = drawn[:, 1].max()
        vectors = np.stack([np.pad(dataset.vectors(start, n + 1), ((0, longest - n), (0, 0))) for start, n in drawn])
        examples.append((vectors[:, :-1].copy(), vectors[:, 1:].copy(), np.arange(longest) < drawn[:, 1:], None))
    return examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--compile", action="store_true", help="let the peer try torch.compile, which takes minutes")
    args = parser.parse_args()
    count, dataset = max(args.rounds, 3) + 2, Dataset(args.data)
    intervals = [f"train.steps={2 * STRETCH}", f"train.log_every={STRETCH}", "train.validation_batches=1"]
    config = load_config(args.preset, ["curriculum.switch_at=[0,0]", *intervals])
    whole = load_config(args.preset, ["curriculum.switch_at=[0,0]", *ALL_HEADS])
    batches, with_heads = (
        list(Batches(dataset, each, split=Split.TRAIN, tags=dataset.domains).prefetched(0, count))
        for each in (config, whole)
    )
    task, whole_task = (
        task_for(each, vector_width=dataset.space.width, domains=len(dataset.domains)) for each in (config, whole)
    )
    steps = {"VMMoE": stepper(task, batches), "VMMoE, all heads": stepper(whole_task, with_heads)}
    real = [[batch.loss_mask.sum() for batch in each] for each in (batches, with_heads)]
    layouts = {
        "packed": [(b.inputs.vectors, b.targets, b.loss_mask, b.inputs.position.astype(np.int64)) for b in batches],
        "bucketed": padded_examples(dataset, config, count, bucketed=True),
        "padded": padded_examples(dataset, config, count, bucketed=False),
    }
    for layout, examples in layouts.items():
        peer_stepper = functools.partial(peer.stepper, config.model, examples)
        steps[f"peer, {layout}"] = peer_stepper(peer.best_setting(peer_stepper, compiled=args.compile))
        real.append([np.sum(example[2]) for example in examples])

    # Padded batches differ in size, so this race is by the mean, which the mean count of concepts matches.
    seconds = race(steps, rounds=count - 2, summary=statistics.mean)
    show({name: np.mean(counts[2:]) / seconds[name] for name, counts in zip(steps, real, strict=True)})

    def from_disk(folder: Path) -> float:
        """The run's own figure for its last stretch of steps."""
        return train(config, dataset, folder).history()[-1]["concepts_per_second"]

    def without_input() -> float:
        """As many steps on batches that are already on the device, waiting only at the end."""
        state, inputs = task.init({}, 0, 0), [on_devices(task, batch) for batch in batches[:STRETCH]]
        state, _ = jax.block_until_ready(task.train_step(state, inputs[0], 0, task.schedule))
        start = time.perf_counter()
        for batch in inputs:
            state, _ = task.train_step(state, batch, 0, task.schedule)
        jax.block_until_ready(state)
        return sum(batch.inputs.real.sum() for batch in batches[:STRETCH]) / (time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as scratch:
        turns = [(from_disk(Path(scratch, str(turn))), without_input()) for turn in range(3)]
    show(dict(zip(("train, from disk", "bare step"), np.median(turns, axis=0), strict=True)))


if __name__ == "__main__":
    main()
