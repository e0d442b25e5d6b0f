"""Train on parallel text, and measure translation on held-out pairs.

It prepares DIR/data and trains DIR/run. The same command again resumes.
"""

import argparse
import textwrap
from pathlib import Path
from typing import Any

from data_prep.errors import UserError, needs_extra
from vmmoe_jax.cli.options import add_split_argument, positive
from vmmoe_jax.cli.text import table
from vmmoe_jax.cli.train import add_config_arguments
from vmmoe_jax.evaluate.wording import difference

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
COLUMNS = {"accuracy": "accuracy", "mrr": "MRR", "cosine": "cosine"}
ROWS = {"model": "model", "source": "source vector, unchanged", "ceiling": "true vector (ceiling)"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add(
        "--source",
        action="append",
        required=True,
        help="parallel text, such as 'news.en,response=news.de', a table, or tfds:wmt14_translate/de-en; may repeat",
    )
    add("--out", metavar="DIR", type=Path, required=True, help="the folder for the data set and the run")
    add("--encoder", metavar="NAME_OR_FOLDER", default=ENCODER, help="a multilingual one (default: %(default)s)")
    add("--max-concepts", metavar="N", type=int, help="take at most this many, two a pair, shared among the sources")
    add_split_argument(parser)
    add(
        "--decoder",
        metavar="D",
        default="nearest",
        help="a folder from train-decoder, or nearest, which retrieves a training response (default: nearest)",
    )
    add("--samples", metavar="N", type=positive, default=1000, help="pairs to decode (default: 1000)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from vmmoe_jax.config import load_config

    config = load_config(args.config, args.overrides)  # before the slow imports, so that a typo costs no wait
    with needs_extra("prep"):
        from data_prep.prepare import check_request, prepare
        from data_prep.sources import Source

    data, trained = args.out / "data", args.out / "run"
    sources = [Source.parse(spec, default_kind="parallel") for spec in args.source]
    check_request(sources, data, 2, args.max_concepts)

    from vmmoe_jax.studies.translation import HeldOutPairs, require_parallel, study_translation, training_responses

    for source in sources:
        require_parallel(source)

    from data_prep.dataset import Dataset
    from data_prep.splits import Split
    from vmmoe_jax.infer.decoding import open_decoder
    from vmmoe_jax.infer.encoding import load_encoder
    from vmmoe_jax.infer.model import Model
    from vmmoe_jax.infer.stored import holds_model
    from vmmoe_jax.train.loop import train
    from vmmoe_jax.train.run import Run

    encoder = load_encoder(args.encoder)
    prepared = prepare(sources, data, encoder, max_concepts=args.max_concepts)
    dataset = Dataset(data)
    if holds_model(trained) and Run.open(trained).snapshot != dataset.snapshot:  # it would resume without the new pairs
        raise UserError(f"{trained} began on other sources: choose a new --out")
    pairs = HeldOutPairs(dataset, Split[args.split.upper()])
    decoder = open_decoder(
        args.decoder,
        space=dataset.space,
        typical_norm=dataset.statistics.typical_norm,
        encoder=lambda: encoder,
        bank=lambda: training_responses(dataset),
    )
    train(config, data, trained)
    model = Model.open(trained)
    return study_translation(model, pairs, decoder, samples=args.samples) | {"step": model.step, "data": prepared}


def render(result: dict[str, Any]) -> str:
    def row(name: str) -> list[str]:
        scores = result[name]
        return [ROWS[name], *(f"{scores[m]:.3f} " if m in scores else "" for m in COLUMNS), f"{scores['bleu']:.1f}"]

    rows = [*map(row, ROWS), ["model minus source", *(difference(result["against_source"][m]) for m in COLUMNS), ""]]
    notes = [
        f"The model of step {result['step']:,} ranked {result['pool_size']:,} held-out responses for each of "
        f"{result['pairs']:,} prompts. * marks a difference whose 95% interval excludes zero.",
        f"BLEU is on {len(result['samples']):,} texts, "
        + ("retrieved from the training responses." if result["retrieved"] else "written by the decoder."),
        f"{result['targets_in_training']:.1%} of the true responses also occur in training.",
    ]
    if skipped := result["pairs_over_budget"]:
        notes.append(f"Left out, with a side over the token budget: {skipped:,}.")
    header = [f"{result['split']} split", *(f"{title} " for title in COLUMNS.values()), "BLEU"]
    return f"{table(header, rows)}\n\n{textwrap.fill(' '.join(notes), 100)}"
