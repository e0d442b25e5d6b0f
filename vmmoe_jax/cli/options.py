"""Options that several commands share."""

import argparse

from vmmoe_jax.bridge.options import DecodeOptions
from vmmoe_jax.infer.options import Sampling


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def add_split_argument(parser: argparse.ArgumentParser) -> None:
    meaning = "default: validation, which leaves test for a final figure"
    parser.add_argument("--split", type=str.lower, choices=("validation", "test"), default="validation", help=meaning)


def add_decoder_arguments(parser: argparse.ArgumentParser, *, default: str | None) -> None:
    group = parser.add_argument_group("decoding")
    choices = "nearest, jxm, ielab or a folder" + (f" (default: {default})" if default else "")
    group.add_argument("--decoder", metavar="D", default=default, help=f"how vectors become text: {choices}")
    for flag, value, meaning in (
        ("--rounds", DecodeOptions.rounds, "rounds of vec2text's correction, or 0 for none"),
        ("--beam", DecodeOptions.beam, "texts to keep in play for each vector"),
        ("--batch-size", DecodeOptions.batch_size, "texts to write at once"),
    ):
        group.add_argument(flag, metavar="N", type=int, default=value, help=f"{meaning} (default: {value})")
    group.add_argument("--encoder", metavar="FOLDER", help="where the vectors' encoder is, if it is a local one")


def decode_options(args: argparse.Namespace) -> DecodeOptions:
    return DecodeOptions(rounds=args.rounds, beam=args.beam, batch_size=args.batch_size)


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument("--seed", metavar="S", type=int, default=0, help="for the samples (default: 0)")
    for name, kind, meaning in (
        ("temperature", float, "the scale of a sample's noise; 0 uses the mean head"),
        ("guidance", float, "how close samples keep to their context; 1 is as trained"),
        ("drafts", int, "samples a step, for the rank head to choose among"),
    ):
        described = f"{meaning} (default: %(default)s)"
        group.add_argument(
            f"--{name}", metavar=name[0].upper(), type=kind, default=getattr(Sampling, name), help=described
        )


def sampling_options(args: argparse.Namespace) -> Sampling:
    return Sampling(args.temperature, args.guidance, args.drafts, args.seed)
