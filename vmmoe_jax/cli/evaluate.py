"""Compare models with tuned baselines on held-out documents."""

import argparse
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vmmoe_jax.cli.options import add_sampling_arguments, add_split_argument, add_text_arguments, positive
from vmmoe_jax.cli.text import printable, table
from vmmoe_jax.evaluation.report import tables
from vmmoe_jax.evaluation.report.tables import COLUMNS, generation_tables

WIDTH = 100
NAME_WIDTH = 28


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="RUN_OR_BUNDLE", type=Path, nargs="+", help="several give one table")
    parser.add_argument("--data", type=Path, required=True, help="a data set in the models' space")
    add_split_argument(parser)
    meaning = "the models' training data, to fit the baselines on (default: --data, or for a test set the run's own)"
    parser.add_argument("--train-data", metavar="DATA", type=Path, help=meaning)
    parser.add_argument("--samples", metavar="N", type=positive, default=256, help="positions to decode (default: 256)")
    parser.add_argument("--save-vectors", metavar="DIR", type=Path, help="save those positions for `vmmoe decode`")
    parser.add_argument(
        "--rollouts",
        metavar="N",
        type=int,
        default=32,
        help="openings to continue in each domain; 0 skips (default: 32)",
    )
    add_sampling_arguments(parser)
    add_text_arguments(parser, decoder=None)


def render(result: dict[str, Any]) -> str:
    sections = [(_label(title), section) for title, section in tables.sections_of(result)]
    scores = [row for title, section in sections for row in _score_rows(title, section)]
    pools = [_pool_row(title, section) for title, section in sections]
    experts = [
        [_label(name), f"{result['steps'][name]:,}", *tables.expert_cells(run["experts"]).values()]
        for name, run in result["runs"].items()
    ]
    notes = list(tables.protocol_notes(result))
    notes += [
        f"{title}: {_label(name)} {tables.verdict(section, name)}"
        for title, section in sections
        for name in section["runs"]
    ]
    parts = [
        table([f"{result['split']} split", "documents", "positions", "pool", "targets in training"], pools),
        table(["experts of", "step", *tables.expert_cells(result["experts"])], experts),
        table(["", *(f"{title} " for title in COLUMNS.values())], scores[:-1]),
        "Higher is better. * marks a difference whose 95% interval excludes zero.",
        "\n".join(map(_wrapped, notes)),
    ]
    for part in generation_tables(result["generation"]) if "generation" in result else ():
        rows = [["  " * label.startswith(" ") + printable(label), *cells] for label, *cells in part.rows]
        parts += [table([part.title, *part.headings], rows), _wrapped(part.note)]
    if text := result.get("text"):
        parts += [_systems("as text", text, tables.TEXT_COLUMNS), _wrapped(tables.text_note(result))]
    if judge := result.get("judge"):
        parts += [_systems("judged", judge, tables.JUDGE_COLUMNS), _wrapped(tables.judge_note(judge))]
    written = {"saved_vectors": "Vectors, with corpus text", "report": "Report"}
    parts.append("\n".join(f"{what}: {result[key]}" for key, what in written.items() if key in result))
    return "\n\n".join(filter(None, parts))


def _score_rows(title: str, section: dict[str, Any]) -> Iterator[list[str]]:
    def figures(label: str, values: dict[str, float]) -> list[str]:
        return [f"  {label}", *(f"{values[metric]:.3f} " for metric in COLUMNS)]

    blank = [""] * len(COLUMNS)
    yield [title, *blank]
    for label, values in tables.baseline_rows(section):
        yield figures(label, values)
    for name, values in section["models"].items():
        against = section["runs"][name]["against_best"]
        yield figures(_label(name), values)
        yield ["    minus best baseline", *(tables.difference(against[metric]) for metric in COLUMNS)]
    yield ["", *blank]


def _pool_row(title: str, section: dict[str, Any]) -> list[str]:
    counts = [f"{section[key]:,}" if key in section else "" for key in ("documents", "positions", "pool_size")]
    return [title, *counts, tables.in_training(section)]


def _systems(title: str, scores: dict[str, Any], columns: dict[str, tuple[str, int]]) -> str:
    rows = [[_label(label), *cells] for label, *cells in tables.system_rows(scores, columns)]
    return table([title, *(heading for heading, _ in columns.values())], rows)


def _wrapped(line: str) -> str:
    return textwrap.fill(printable(line), WIDTH, subsequent_indent="  ")


def _label(name: str) -> str:
    """A name fit for the table. A long one keeps both ends, since runs of a sweep may differ at either."""
    name, half = printable(name), NAME_WIDTH // 2
    return name if len(name) <= NAME_WIDTH else f"{name[: half - 2]}..{name[-half:]}"
