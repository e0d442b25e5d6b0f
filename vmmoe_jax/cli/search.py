"""Find the concepts of a data set that are nearest to a text."""

import argparse
from pathlib import Path
from typing import Any

from vmmoe_jax.cli.text import printable, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", type=Path)
    add("query", metavar="TEXT", help="one concept, within the data set's token budget")
    add("-k", type=int, default=10, metavar="N", help="how many concepts to show (default: 10)")
    add("--encoder", metavar="NAME_OR_FOLDER", help="where the data set's encoder is, if it has moved")


def render(result: dict[str, Any]) -> str:
    rows = [[f"{c['cosine']:.3f}", printable(c["domain"]), c["split"]] for c in result["concepts"]]
    lines = table(["cosine", "domain", "split"], rows).splitlines()
    texts = ["text", *(printable(concept["text"]) for concept in result["concepts"])]
    return "\n".join(f"{line}  {text}" for line, text in zip(lines, texts, strict=True))
