"""Turn vectors into text, and score it if they come from `evaluate --save-vectors`."""

import argparse
from pathlib import Path
from typing import Any

from vmmoe_jax.cli import evaluate
from vmmoe_jax.cli.options import add_text_arguments
from vmmoe_jax.cli.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vectors", metavar="VECTORS", type=Path, help="a .npy file, or a folder from --save-vectors")
    parser.add_argument("--like", metavar="DATA_OR_BUNDLE", type=Path, help="whose space the vectors are in")
    parser.add_argument("--data", type=Path, help="a data set for `nearest` to retrieve from, in place of --like")
    add_text_arguments(parser, decoder="nearest")


def render(result: dict[str, Any]) -> str:
    if "domains" in result:
        return evaluate.render(result)
    lines = [printable(sentence) for sentence in result["sentences"]]
    return "\n".join([*lines, "(retrieved from the corpus)"] if result["retrieved"] else lines)
