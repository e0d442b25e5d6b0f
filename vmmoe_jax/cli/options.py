"""Options that several commands share."""

import argparse
from pathlib import Path

from vmmoe_jax.decoders.options import DecodeOptions
from vmmoe_jax.inference.options import Sampling


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def add_split_argument(parser: argparse.ArgumentParser) -> None:
    meaning = "default: validation, which leaves test for a final figure"
    parser.add_argument("--split", type=str.lower, choices=("validation", "test"), default="validation", help=meaning)


def add_decoder_arguments(parser: argparse.ArgumentParser, *, default: str | None) -> None:
    group = parser.add_argument_group("decoding")
    choices = "nearest, jxm, ielab, a plug-in or a folder" + (f" (default: {default})" if default else "")
    group.add_argument("--decoder", metavar="D", default=default, help=f"how vectors become text: {choices}")
    for flag, value, meaning in (
        ("--rounds", DecodeOptions.rounds, "rounds of vec2text's correction, or 0 for none"),
        ("--beam", DecodeOptions.beam, "texts to keep in play for each vector"),
        ("--batch-size", DecodeOptions.batch_size, "texts to write at once"),
    ):
        group.add_argument(flag, metavar="N", type=int, default=value, help=f"{meaning} (default: {value})")
    group.add_argument("--encoder", metavar="FOLDER", help="where the vectors' encoder is, if it is a local one")


def add_text_arguments(parser: argparse.ArgumentParser, *, decoder: str | None) -> None:
    parser.add_argument("--report", metavar="FILE.html", type=Path, help="write a page, which quotes the corpus")
    add_decoder_arguments(parser, default=decoder)
    group = parser.add_argument_group("judging")
    group.add_argument("--judge", metavar="MODEL", help="a transformers model or folder, or a model at --judge-url")
    group.add_argument("--judge-url", metavar="URL", help="an OpenAI-compatible server, which is sent corpus text")
    group.add_argument("--judge-samples", metavar="N", type=positive, default=50, help="positions (default: 50)")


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
