"""Describe a data set, a run or a bundle. Checks the files of a data set or a bundle."""

import argparse
from pathlib import Path
from typing import Any

from vmmoe_jax.cli import export, prepare, train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DATA_OR_RUN_OR_BUNDLE", type=Path)


def render(result: dict[str, Any]) -> str:
    if result["kind"] == "run":
        return "\n".join([train.render(result), "", *(f"{key}={value}" for key, value in result["config"].items())])
    return export.render(result) if result["kind"] == "bundle" else prepare.render(result)
