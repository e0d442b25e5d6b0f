"""Train thought slots on a data set's texts, and score them. The same command again resumes."""

import argparse
from pathlib import Path
from typing import Any

from vmmoe_jax.cli.options import add_split_argument
from vmmoe_jax.cli.text import printable, table
from vmmoe_jax.studies.slots.config import MODES, RECIPES, SlotConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    defaults = " ".join(f"{key}={value}" for key, value in SlotConfig.of("scaled").flat().items())
    add("overrides", metavar="key=value", nargs="*", default=[], help=f"the scaled recipe is: {defaults}")
    add("--data", type=Path, required=True, help="a data set from `vmmoe prepare`")
    add("--out", metavar="FOLDER", type=Path, required=True, help="the folder to give to --encoder and --decoder")
    add("--encoder", metavar="NAME_OR_FOLDER", help="the frozen transformers model (default: that of DATA)")
    add("--recipe", choices=RECIPES, default="scaled", help="32 slots of 32 numbers, or 1 of 64 (default: scaled)")
    add_split_argument(parser)


def render(result: dict[str, Any]) -> str:
    config = result["config"]
    rows = [
        [label, *(f"{result['accuracy'][mode][key]:.1%}" for key in ("tokens", "control", "texts"))]
        for mode, label in MODES.items()
    ]
    lines = [
        f"{result['run']}: {config['model.slots']} x {config['model.slot_width']} numbers a text, from "
        f"{printable(result['encoder'])}. {result['parameters']:,} parameters, best at step {result['best_step']}",
        f"{result['texts']:,} {result['split']} texts that never occur in training "
        f"({result['too_long']:,} more were over model.max_tokens={config['model.max_tokens']}):",
        table(["accuracy", "tokens", "with another text's slots", "whole texts"], rows),
        f"Tokens that training never met count as wrong: {result['unseen_tokens']:,} of {result['tokens']:,}",
        f"Report: {result['report']}",
    ]
    return "\n".join(lines)
