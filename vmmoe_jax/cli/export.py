"""Write a run's best weights as a bundle that can be shared."""

import argparse
from pathlib import Path
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("--out", metavar="BUNDLE", type=Path, required=True, help="a new folder")
    parser.add_argument(
        "--bank", metavar="N", type=int, default=0, help="include the text of N training concepts, for `generate`"
    )
    parser.add_argument("--data", type=Path, help="where the run's data set is now, if --bank needs it and it moved")


def render(result: dict[str, Any]) -> str:
    parameters = result["parameters"]
    return "\n".join(
        [
            f"{result['bundle']}: the weights of step {result['step']}, {result['bytes'] / 1e6:.1f} MB",
            f"{parameters['total']:,} parameters, {parameters['active']:,} active",
            f"Encoder: {result['space']['encoder']}. Domains: {', '.join(result['domains'])}",
            f"It quotes the corpus: its bank holds the text and vectors of {result['bank']:,} training concepts."
            if result["bank"]
            else "It holds no corpus text or vectors.",
        ]
    )
