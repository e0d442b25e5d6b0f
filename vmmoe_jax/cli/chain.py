"""The options that `evaluate` and `decode` share: decoder, judge and report."""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from data_prep.errors import UserError
from vmmoe_jax.cli.options import add_decoder_arguments, decode_options, positive

if TYPE_CHECKING:
    from data_prep.space import Encoder, Space
    from vmmoe_jax.bridge.judge import Judge
    from vmmoe_jax.evaluate.chain import Chain
    from vmmoe_jax.infer.bank import Bank
    from vmmoe_jax.infer.decoding import Decoder


def add_chain_arguments(parser: argparse.ArgumentParser, *, decoder: str | None) -> None:
    parser.add_argument("--report", metavar="FILE.html", type=Path, help="write a page, which quotes the corpus")
    add_decoder_arguments(parser, default=decoder)
    group = parser.add_argument_group("judging")
    group.add_argument("--judge", metavar="MODEL", help="a transformers model or folder, or a model at --judge-url")
    group.add_argument("--judge-url", metavar="URL", help="an OpenAI-compatible server, which is sent corpus text")
    group.add_argument("--judge-samples", metavar="N", type=positive, default=50, help="positions (default: 50)")


def open_chain(args: argparse.Namespace, space: "Space", typical_norm: float, bank: Callable[[], "Bank"]) -> "Chain":
    from vmmoe_jax.evaluate.chain import Chain
    from vmmoe_jax.evaluate.text_scores import by_decoding, by_retrieval

    judge, bank = _judge(args), functools.cache(bank)
    decoder, encoder = decoder_and_encoder(args, space, typical_norm, bank)
    return Chain(
        decoder=Path(os.path.normpath(Path(args.decoder or "nearest").absolute())).name,
        retrieved=decoder.retrieved,
        round_trip=by_retrieval(bank()) if decoder.retrieved else by_decoding(decoder.decode, encoder()),
        scored=bool(args.decoder or args.judge),
        judge=judge,
        judge_samples=args.judge_samples,
        report=args.report,
    )


def decoder_and_encoder(
    args: argparse.Namespace, space: "Space", typical_norm: float, bank: Callable[[], "Bank"]
) -> tuple["Decoder", Callable[[], "Encoder"]]:
    from vmmoe_jax.infer.decoding import NEAREST, open_decoder
    from vmmoe_jax.infer.encoding import encoder_for

    @functools.cache
    def encoder() -> "Encoder":
        return encoder_for(space, args.encoder)

    name, options = args.decoder or NEAREST, decode_options(args)
    return open_decoder(
        name, space=space, typical_norm=typical_norm, encoder=encoder, bank=bank, options=options
    ), encoder


def _judge(args: argparse.Namespace) -> Callable[[], "Judge"] | None:
    """A local model is loaded only when its turn comes, so that its failure costs no other score."""
    if not args.judge:
        if args.judge_url:
            raise UserError("--judge-url needs --judge, the name of a model on that server")
        return None
    if "://" in args.judge:
        raise UserError("--judge takes a model's name: give a server as --judge MODEL --judge-url URL")
    if args.judge_url is not None:
        from vmmoe_jax.bridge.judge_endpoint import EndpointJudge

        endpoint = EndpointJudge(args.judge, args.judge_url)
        return lambda: endpoint

    @functools.cache
    def load() -> "Judge":
        from vmmoe_jax.bridge.judge_local import LocalJudge

        return LocalJudge(args.judge)

    return load
