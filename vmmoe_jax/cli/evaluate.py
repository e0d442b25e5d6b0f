"""Compare models with tuned baselines on held-out documents."""

import argparse
import os
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from data_prep.errors import UserError
from vmmoe_jax.cli.chain import add_chain_arguments, open_chain
from vmmoe_jax.cli.options import add_sampling_arguments, add_split_argument, positive, sampling_options
from vmmoe_jax.cli.text import printable, table
from vmmoe_jax.evaluate import wording
from vmmoe_jax.evaluate.generation_tables import generation_tables
from vmmoe_jax.evaluate.wording import COLUMNS

WIDTH = 100
NAME_WIDTH = 28
MAX_ROLLOUTS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="RUN_OR_BUNDLE", type=Path, nargs="+", help="several give one table")
    parser.add_argument("--data", type=Path, required=True, help="a data set in the models' space")
    add_split_argument(parser)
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
    add_chain_arguments(parser, decoder=None)


def run(args: argparse.Namespace) -> dict[str, Any]:
    from data_prep.dataset import Dataset
    from data_prep.splits import Split
    from vmmoe_jax.evaluate.chain import failure_noted
    from vmmoe_jax.evaluate.curves import curves_of
    from vmmoe_jax.evaluate.evaluation import evaluate_and_sample
    from vmmoe_jax.evaluate.generation import GenerationTrial
    from vmmoe_jax.evaluate.handoff import Handoff, require_handoff_place
    from vmmoe_jax.infer.bank import DatasetBank
    from vmmoe_jax.infer.model import Model

    sampling = sampling_options(args)
    if not 0 <= args.rollouts <= MAX_ROLLOUTS:
        raise UserError(f"--rollouts is a number from 0 to {MAX_ROLLOUTS:,}, not {args.rollouts}")
    if args.save_vectors:
        require_handoff_place(args.save_vectors)
    dataset, split, paths = Dataset(args.data), Split[args.split.upper()], named(args.models)
    if args.decoder or args.judge or args.save_vectors:
        dataset.require_text("scoring decoded predictions")
    chain = None
    if args.decoder or args.judge or args.judge_url or args.report:
        bank = DatasetBank(dataset, training_only=True)
        chain = open_chain(args, dataset.space, dataset.statistics.typical_norm, lambda: bank)
    models = {name: Model.open(path) for name, path in paths.items()}
    samples = args.samples if chain or args.save_vectors else 0
    result, sample = evaluate_and_sample(models, dataset, split=split, samples=samples)
    if args.rollouts:
        decoder = chain.round_trip if chain and not chain.retrieved else None
        judging = chain.judge if chain else None, max(args.judge_samples // len(result["domains"]), 1)
        with failure_noted(result):
            result["generation"] = GenerationTrial(dataset, split, args.rollouts, sampling, decoder, *judging).run(
                models
            )
    if not samples:
        return result

    handoff = Handoff(result, sample, {name: curves_of(path) for name, path in paths.items()})
    if args.save_vectors:
        with failure_noted(result):
            handoff.save(args.save_vectors)
            result["saved_vectors"] = str(args.save_vectors)
    return chain.run(handoff) if chain else result


def named(paths: Sequence[Path]) -> dict[str, Path]:
    """Each folder under the shortest end of its path that no other shares. Names get published, and paths must not."""
    parts = {Path(os.path.normpath(path.absolute())).parts: path for path in paths}

    def ending(own: tuple[str, ...]) -> tuple[str, ...]:
        endings = (own[-size:] for size in range(1, len(own) + 1))
        return next(end for end in endings if sum(other[-len(end) :] == end for other in parts) == 1)

    return {str(Path(*ending(own))): path for own, path in parts.items()}


def render(result: dict[str, Any]) -> str:
    sections = [(_label(title), section) for title, section in wording.sections_of(result)]
    scores = [row for title, section in sections for row in _score_rows(title, section)]
    pools = [_pool_row(title, section) for title, section in sections]
    experts = [
        [_label(name), f"{result['steps'][name]:,}", *wording.expert_cells(run["experts"]).values()]
        for name, run in result["runs"].items()
    ]
    notes = [f"{_label(domain)} is left out: it has {reason}." for domain, reason in result["left_out"].items()]
    notes += [
        f"{title}: {_label(name)} {wording.verdict(section, name)}"
        for title, section in sections
        for name in section["runs"]
    ]
    parts = [
        table([f"{result['split']} split", "documents", "positions", "pool", "targets in training"], pools),
        table(["model", "step", *wording.expert_cells(result["experts"])], experts),
        table(["", *(f"{title} " for title in COLUMNS.values())], scores[:-1]),
        "Higher is better. * marks a difference whose 95% interval excludes zero.",
        "\n".join(map(_wrapped, notes)),
    ]
    for part in generation_tables(result["generation"]) if "generation" in result else ():
        rows = [["  " * label.startswith(" ") + printable(label), *cells] for label, *cells in part.rows]
        parts += [table([part.title, *part.headings], rows), _wrapped(part.note)]
    if text := result.get("text"):
        parts += [_contestants("as text", text, wording.TEXT_COLUMNS), _wrapped(wording.text_note(result))]
    if judge := result.get("judge"):
        parts += [_contestants("judged", judge, wording.JUDGE_COLUMNS), _wrapped(wording.judge_note(judge))]
    written = {"saved_vectors": "Vectors, with corpus text", "report": "Report"}
    parts.append("\n".join(f"{what}: {result[key]}" for key, what in written.items() if key in result))
    return "\n\n".join(filter(None, parts))


def _score_rows(title: str, section: dict[str, Any]) -> Iterator[list[str]]:
    def figures(label: str, values: dict[str, float]) -> list[str]:
        return [f"  {label}", *(f"{values[metric]:.3f} " for metric in COLUMNS)]

    blank = [""] * len(COLUMNS)
    yield [title, *blank]
    for label, values in wording.baseline_rows(section):
        yield figures(label, values)
    for name, values in section["models"].items():
        against = section["runs"][name]["against_best"]
        yield figures(_label(name), values)
        yield ["    minus best baseline", *(wording.difference(against[metric]) for metric in COLUMNS)]
    yield ["", *blank]


def _pool_row(title: str, section: dict[str, Any]) -> list[str]:
    counts = [f"{section[key]:,}" if key in section else "" for key in ("documents", "positions", "pool_size")]
    return [title, *counts, f"{section['targets_in_training']:.1%}"]


def _contestants(title: str, scores: dict[str, Any], columns: dict[str, tuple[str, int]]) -> str:
    rows = [[_label(label), *cells] for label, *cells in wording.contestant_rows(scores, columns)]
    return table([title, *(heading for heading, _ in columns.values())], rows)


def _wrapped(line: str) -> str:
    return textwrap.fill(printable(line), WIDTH, subsequent_indent="  ")


def _label(name: str) -> str:
    """A name fit for the table. A long one keeps both ends, since runs of a sweep may differ at either."""
    name, half = printable(name), NAME_WIDTH // 2
    return name if len(name) <= NAME_WIDTH else f"{name[: half - 2]}..{name[-half:]}"
