"""Continue a text, concept by concept."""

import argparse
from pathlib import Path
from typing import Any

from vmmoe_jax.cli.options import add_decoder_arguments, add_sampling_arguments, decode_options, sampling_options
from vmmoe_jax.cli.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="BUNDLE", type=Path, help="a bundle or a run")
    parser.add_argument("text", metavar="TEXT", help="the opening")
    parser.add_argument("--steps", metavar="N", type=int, default=8, help="the most concepts to add (default: 8)")
    parser.add_argument("--ending", metavar="TEXT", help="write exactly N concepts that lead to this")
    parser.add_argument("--no-stop", action="store_true", help="go on where the model would end the document")
    parser.add_argument("--domain", metavar="NAME", help="one of the model's domain tags")
    parser.add_argument("--data", type=Path, help="a data set to retrieve from, in place of the bundle's bank")
    add_sampling_arguments(parser)
    add_decoder_arguments(parser, default="nearest")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from vmmoe_jax import load
    from vmmoe_jax.infer.prose import continue_text

    options, sampling = decode_options(args), sampling_options(args)
    return continue_text(
        load(args.model, data=args.data, encoder=args.encoder),
        args.text,
        steps=args.steps,
        ending=args.ending,
        may_stop=not args.no_stop,
        domain=args.domain,
        sampling=sampling,
        decoder=args.decoder,
        options=options,
    )


def render(result: dict[str, Any]) -> str:
    lines = [f"> {printable(concept)}" for concept in result["opening"]]
    lines += [f"  {printable(sentence)}" for sentence in result["sentences"]]
    lines += [f"> {printable(concept)}" for concept in result["ending"]]
    return "\n".join([*lines, "  (retrieved from the corpus)"] if result["retrieved"] else lines)
