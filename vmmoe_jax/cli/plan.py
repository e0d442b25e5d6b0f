"""Size a run for hardware that is not at hand, and check that its step lowers or compiles there."""

import argparse
from pathlib import Path
from typing import Any

from vmmoe_jax.cli.text import table
from vmmoe_jax.cli.train import add_config_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--target", required=True, help="an accelerator and a count, such as v6e-256 or h100-8")
    parser.add_argument("--width", metavar="N", type=int, default=768, help="the vectors' width (default: 768)")
    parser.add_argument("--domains", metavar="N", type=int, default=1, help="in the data set (default: 1)")
    parser.add_argument("--compile", action="store_true", help="run XLA's compiler for h100 or h200. It needs no GPU")
    parser.add_argument("--hlo", metavar="FILE", type=Path, help="with --compile: save the compiled step, as text")


def render(result: dict[str, Any]) -> str:
    def column(title: str, unit: str, scale: float, values: dict[str, float]) -> str:
        return table([title, unit], [[name.replace("_", " "), f"{n * scale:.2f}"] for name, n in values.items()])

    compiled, mesh = result.get("compiled"), " x ".join(f"{axis} {size}" for axis, size in result["mesh"].items())
    kernels = " ".join(f"mesh.{key}={name}" for key, name in result["kernels"].items())
    overview = [
        f"{result['target']}: {mesh}",
        f"The step {'compiles' if compiled else 'lowers'} for {result['lowered_for']}, with {kernels}.",
        f"{result['parameters']['total']:,} parameters, {result['parameters']['active']:,} active",
        f"A checkpoint is {result['checkpoint_bytes'] / 1e9:.2f} GB.",
        f"A step is {result['concepts_per_step']:,} concepts and {result['flops_per_step']:.3g} FLOPs.",
    ]
    if compiled:
        overview.append(
            f"A device runs {compiled['kernels']:,} kernels, which read and write "
            f"{compiled['traffic_bytes'] / 1e9:.2f} GB, and sends {compiled['sent_bytes'] / 1e9:.2f} GB."
        )
    tables = [
        column(
            f"{'compiled' if compiled else 'estimated'} memory of a device", "GB", 1e-9, result["memory_per_device"]
        ),
        column("least time of a step, at the peak of its", "ms", 1e3, result["least_seconds_per_step"]),
    ]
    if result["devices"] > 1:
        tables.insert(1, column("estimated sending by a device", "GB", 1e-9, result["collective_bytes_per_device"]))
    verdicts = [
        f"It fits, by {'the compiler' if compiled else 'this estimate'}."
        if result["fits"]
        else "It does not fit: try train.remat=true, a larger train.accumulate or mesh.fsdp, or more devices."
    ]
    if result["limited_by"] == "links":
        verdicts.append(
            "The links are the limit. More train.rows or mesh.expert lighten the weights' share, "
            "and a larger model.expert_width the dispatch's."
        )
    return "\n\n".join(["\n".join(overview), *tables, "\n".join(verdicts)])
