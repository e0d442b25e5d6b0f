"""Size a run for hardware that is not at hand, and check that its step lowers there."""

import argparse
from typing import Any

from vmmoe_jax.cli.text import table
from vmmoe_jax.cli.train import add_config_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--target", required=True, help="an accelerator and a count, such as v6e-256 or h100-8")
    parser.add_argument("--width", metavar="N", type=int, default=768, help="the vectors' width (default: 768)")


def render(result: dict[str, Any]) -> str:
    def gigabytes(title: str, sizes: dict[str, int]) -> str:
        return table([title, "GB"], [[name.replace("_", " "), f"{size / 1e9:.2f}"] for name, size in sizes.items()])

    mesh = " x ".join(f"{axis} {size}" for axis, size in result["mesh"].items())
    overview = [
        f"{result['target']}: {mesh}. The training step lowers for {result['lowered_for']}.",
        f"{result['parameters']['total']:,} parameters, {result['parameters']['active']:,} active",
        f"A checkpoint is {result['checkpoint_bytes'] / 1e9:.2f} GB.",
        f"A step is {result['concepts_per_step']:,} concepts and {result['flops_per_step']:.3g} FLOPs: "
        f"{result['seconds_per_step_at_peak']:.3g} s at the data sheet's peak.",
    ]
    return "\n\n".join(
        [
            "\n".join(overview),
            gigabytes("estimated memory of a device", result["memory_per_device"]),
            gigabytes("sent by a device in a step", result["collective_bytes_per_device"]),
            "It fits, by this estimate."
            if result["fits"]
            else "It does not fit: try train.remat=true, a larger train.accumulate or mesh.fsdp, or more devices.",
        ]
    )
