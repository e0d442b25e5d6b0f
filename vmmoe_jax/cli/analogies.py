"""Compare bare words with sentences as concepts, on BATS' analogies."""

import argparse
import textwrap
from pathlib import Path
from typing import Any

from vmmoe_jax.cli.options import add_decoder_arguments, positive
from vmmoe_jax.cli.text import table
from vmmoe_jax.evaluation.report.tables import difference

FORMS = ("words", "sentences")
MATCHING = {"top_5": "top-5 match rate", "analogy": "analogy accuracy"}
OTHERS = {
    "bleu": ("round trip: BLEU", 1),
    "bleu_1": ("round trip: BLEU-1", 1),
    "rouge_l": ("round trip: ROUGE-L", 1),
    "word_kept": ("round trip: word kept", 3),
    "entropy": ("routing entropy", 2),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN_OR_BUNDLE", type=Path, help="gives the encoder and the routers")
    add(
        "--bats",
        metavar="FOLDER",
        type=Path,
        required=True,
        help="BATS as it unpacks, or files named I1.txt to L10.txt",
    )
    add("--questions", metavar="N", type=positive, help="ask at most this many of each relation (default: all)")
    add("--samples", metavar="N", type=positive, default=200, help="pairs to decode (default: 200)")
    add("--data", type=Path, help="a data set for the nearest decoder, in place of the model's own")
    add_decoder_arguments(parser, default="nearest")


def render(result: dict[str, Any]) -> str:
    columns, rows = [result[name] for name in (*FORMS, "chance")], []
    for key, title in MATCHING.items():
        rows.append(
            [title, *(f"{own[key]:.3f}" for own in columns), difference(result["sentences_against_words"][key])]
        )
        for group in result["chance"]["groups"]:
            rows.append([f"  {group}", *(f"{own['groups'][group][key]:.3f}" for own in columns), ""])
    for key, (title, digits) in OTHERS.items():
        values = (result[name][key] for name in FORMS)
        rows.append([title, *("-" if value is None else f"{value:.{digits}f}" for value in values), "", ""])
    how = "retrieved from a bank" if result["retrieved"] else "decoded"
    note = (
        f"{result['questions']:,} questions on {result['relations']} relations. Pairs left out because they contain "
        f"their answer: {result['pairs_that_contain_their_answer']:,}. * marks a difference whose 95% interval "
        f"excludes zero. {result['decoded']:,} pairs were {how}; one word is too short for BLEU. "
        f"Even routing has an entropy of {result['words']['max_entropy']:.2f}."
    )
    return f"{table(['', *FORMS, 'chance', 'difference '], rows)}\n\n{textwrap.fill(note, 100)}"
