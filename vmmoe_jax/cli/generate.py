"""Continue a text, concept by concept."""

import argparse
from pathlib import Path
from typing import Any

from data_prep.files import local_path
from vmmoe_jax.cli.options import add_decoder_arguments, add_sampling_arguments
from vmmoe_jax.cli.text import printable

_FEW_STEPS = 256  # fewer do not repay optimised programs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="BUNDLE", type=Path, help="a bundle or a run")
    parser.add_argument("text", metavar="TEXT", help="the opening")
    parser.add_argument("--steps", metavar="N", type=int, default=8, help="the most concepts to add (default: 8)")
    parser.add_argument("--ending", metavar="TEXT", help="write exactly N concepts that lead to this")
    parser.add_argument("--no-stop", dest="may_stop", action="store_false", help="go on where the model would end")
    parser.add_argument("--domain", metavar="NAME", help="one of the model's domain tags")
    parser.add_argument("--data", type=Path, help="a data set to retrieve from, in place of the bundle's bank")
    add_sampling_arguments(parser)
    add_decoder_arguments(parser, default="nearest")


def run(model: Path, data: Path | None, encoder: str | None, **options: Any) -> dict[str, Any]:
    from data_prep.dataset import Dataset
    from vmmoe_jax.inference.model import Model

    dataset, brief = None if data is None else Dataset(local_path(data)), options["steps"] < _FEW_STEPS
    return Model(local_path(model), data=dataset, encoder=encoder, brief=brief).continue_text(**options)


def render(result: dict[str, Any]) -> str:
    lines = [f"> {printable(concept)}" for concept in result["opening"]]
    lines += [f"  {printable(sentence)}" for sentence in result["sentences"]]
    lines += [f"> {printable(concept)}" for concept in result["ending"]]
    return "\n".join([*lines, "  (retrieved from the corpus)"] if result["retrieved"] else lines)
