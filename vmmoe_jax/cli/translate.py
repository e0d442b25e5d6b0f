"""Train on parallel text, and measure translation on held-out pairs.

It prepares DIR/data and trains DIR/run. The same command again resumes.
"""

import argparse
import textwrap
from pathlib import Path
from typing import Any

from vmmoe_jax.cli.options import add_split_argument, positive
from vmmoe_jax.cli.text import table
from vmmoe_jax.cli.train import add_config_arguments
from vmmoe_jax.evaluation.report.tables import difference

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
