"""Train a decoder for a data set's space. The same command again resumes."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vmmoe_jax.cli.text import table
from vmmoe_jax.decoders.options import DecoderConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = " ".join(f"{key}={value}" for key, value in asdict(DecoderConfig()).items())
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help=f"defaults: {defaults}")
    parser.add_argument("--data", type=Path, required=True, help="a data set from `vmmoe prepare`")
    parser.add_argument("--out", metavar="FOLDER", type=Path, required=True, help="the folder to give to --decoder")


def render(result: dict[str, Any]) -> str:
    heading = f"{result['decoder']}: trained for {result['config']['steps']:,} steps"
    if not (scores := result["validation"]):
        return f"{heading}\nThe data set has too little held-out text to score it on."
    rows = [[name, f"{scores[name]['rouge_l']:.1f}", f"{scores[name]['bleu']:.1f}"] for name in ("true", "shuffled")]
    caption = f"Round trip of {scores['concepts']:,} validation concepts that never occur in training:"
    return "\n".join([heading, caption, table(["vectors", "ROUGE-L", "BLEU"], rows)])
