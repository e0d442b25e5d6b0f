"""A whole training step, against the PyTorch peer and against VMMoE on other kernels."""

import argparse
import functools
import multiprocessing
from collections.abc import Callable
from typing import Any, get_args

import jax
import numpy as np

from benchmarks.timing import peak_resident_bytes, race, show
from vmmoe_jax.config import Config, Matmul, load_config
from vmmoe_jax.model.inputs import Batch, Window, labelled, pack
from vmmoe_jax.training.autotune import tuned_placement
from vmmoe_jax.training.hardware import peak_flops, product_type
from vmmoe_jax.training.sharding import device_mesh
from vmmoe_jax.training.step import NextConceptTask, Task

WIDTH = 768
RANKING_HEADS = [f"model.{part}=true" for part in ("whiten", "copy_path", "rank_head")] + [
    "loss.squared=10",
    "loss.cosine=0",
]


def random_batch(config: Config, seed: int) -> Batch:
    """Full rows, each one window."""
    rows, length = config.train.rows, config.train.row_length
    vectors = np.random.default_rng(seed).standard_normal((rows * length + 1, WIDTH), np.float32).astype(np.float16)
    ids, negatives = np.arange(len(vectors), dtype=np.uint32), config.negatives
    inputs, index = pack([[Window(row * length, length)] for row in range(rows)], vectors, ids * 0, length=length)
    labels = labelled(inputs, index, vectors, ids, np.zeros(len(ids), bool))
    return Batch._make([*labels, np.zeros(rows, np.int32), vectors[None, :negatives], ids[None, :negatives]])


def task_for(config: Config, *, vector_width: int = WIDTH, domains: int = 1) -> Task:
    mesh, sizes = device_mesh(config), {"vector_width": vector_width, "domains": domains}
    return NextConceptTask(config, mesh, tuned_placement(config, mesh, **sizes), **sizes)


def on_devices(task: Task, batch: Batch) -> Batch:
    return jax.device_put(batch, jax.tree.map(lambda like: like.sharding, task.batch_shapes))


def stepper(task: Task, batches: list[Batch]) -> Callable[[int], object]:
    state, placed = task.init({}, 0, 0), [on_devices(task, batch) for batch in batches]

    def step(number: int) -> None:
        nonlocal state
        state, _ = jax.block_until_ready(task.train_step(state, placed[number], 0, task.schedule))

    return step


def peer_examples(batches: list[Batch]) -> list[Any]:
    return [(batch.inputs.vectors, batch.targets, None, None) for batch in batches]


def peak_memory(config: Config, setting: Any) -> float:
    """In bytes, over three steps of VMMoE or of the peer in a `setting`. For a process that has done nothing else."""
    batches = [random_batch(config, seed) for seed in range(3)]
    if setting is None:
        race({"": stepper(task_for(config), batches)}, rounds=1)
        on_device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    else:
        from benchmarks import peer

        race({"": peer.stepper(config.model, peer_examples(batches), setting)}, rounds=1)
        on_device = peer.DEVICE.type == "cuda" and peer.torch.cuda.max_memory_allocated()
    return on_device or peak_resident_bytes()


def main() -> None:
    from benchmarks import peer  # here, so that PyTorch is no part of VMMoE's peak memory

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--kernel", nargs="*", default=[], choices=get_args(Matmul), help="also time VMMoE on these")
    parser.add_argument("--heads", action="store_true", help="also time VMMoE with its copy path and rank head")
    parser.add_argument("--scan", action="store_true", help="also time VMMoE with train.scan_layers=true")
    parser.add_argument("--compile", action="store_true", help="let the peer try torch.compile, which takes minutes")
    parser.add_argument("--memory", action="store_true", help="also measure each side's peak, in a process of its own")
    parser.add_argument("--no-peer", action="store_true", help="leave the memory to VMMoE's variants")
    args = parser.parse_intermixed_args()
    config = load_config(args.preset, args.overrides)
    batches = [random_batch(config, seed) for seed in range(max(args.rounds, 3) + 2)]

    peer_stepper = functools.partial(peer.stepper, config.model, peer_examples(batches))
    settings = {} if args.no_peer else {"peer": peer.best_setting(peer_stepper, compiled=args.compile)}
    peer.torch.cuda.empty_cache()
    # Before this process fills the device.
    for name, setting in ({"VMMoE": None} | settings).items() if args.memory else ():
        with multiprocessing.get_context("spawn").Pool(1) as process:
            print(f"peak memory, {name}: {process.apply(peak_memory, (config, setting)) / 1e9:.2f} GB")

    task = task_for(config)
    contenders = {"VMMoE": stepper(task, batches)} | {name: peer_stepper(best) for name, best in settings.items()}
    for kernel in args.kernel:
        variant = load_config(args.preset, [*args.overrides, f"mesh.matmul={kernel}"])
        contenders[f"VMMoE on {kernel}"] = stepper(task_for(variant), batches)
    if args.scan:
        scanned = load_config(args.preset, [*args.overrides, "train.scan_layers=true"])
        contenders["VMMoE, scanned"] = stepper(task_for(scanned), batches)
    if args.heads:
        whole = load_config(args.preset, [*args.overrides, *RANKING_HEADS])
        contenders["VMMoE, rank head"] = stepper(task_for(whole), [random_batch(whole, s) for s in range(len(batches))])
    seconds = race(contenders, rounds=args.rounds)
    concepts = config.train.rows * config.train.row_length
    show({name: concepts / taken for name, taken in seconds.items()})
    peak = peak_flops(product_type(config.train, jax.default_backend()))
    achieved = concepts / seconds["VMMoE"] * task.model_def.flops_per_concept()
    print(f"MFU {achieved / peak:.0%} of {peak / 1e9:,.0f} GFLOP/s")


if __name__ == "__main__":
    main()
