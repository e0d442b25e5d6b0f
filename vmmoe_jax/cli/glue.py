"""Probe models on GLUE, beside a probe on the encoder's frozen vectors."""

import argparse
from pathlib import Path
from typing import Any

from vmmoe_jax.cli.options import positive
from vmmoe_jax.cli.text import printable, table

METRICS = {"accuracy": "accuracy", "f1": "F1", "matthews": "Matthews", "pearson": "Pearson", "spearman": "Spearman"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="RUN_OR_BUNDLE", type=Path, nargs="+", help="several of one space give one table")
    add("--glue", metavar="FOLDER", required=True, help="a folder with a folder for each task, or tfds:glue")
    add("--tasks", metavar="A,B", help="of MNLI, CoLA, SST-2, QQP, QNLI, MRPC and STS-B (default: all that are there)")
    add("--max-train", metavar="N", type=positive, help="fit on a seeded sample of each task (default: all of it)")
    add("--encoder", metavar="FOLDER", help="where the models' encoder is, if it is a local one")


def render(result: dict[str, Any]) -> str:
    def systems(scores: dict[str, Any]) -> list[Any]:
        return [scores["constant"], scores["vectors"], *scores["models"].values()]

    rows = []
    for name, task in result["tasks"].items():
        for metric in dict.fromkeys([task["metric"], *(m for m in METRICS if m in task["constant"])]):
            label = [f"{name}, {METRICS[metric]}", f"{task['train']:,}", f"{task['dev']:,}"]
            label = label if metric == task["metric"] else [f"  {METRICS[metric]}", "", ""]
            rows.append([*label, *(f"{100 * own[metric]:.1f}" for own in systems(task))])
    rows.append(["average", "", "", *(f"{100 * score:.1f}" for score in systems(result["average"]))])
    header = ["", "train", "dev", "constant guess", "frozen vectors", *map(printable, result["average"]["models"])]
    notes = ["Linear probes, scored on dev. The average is of each task's first line."]
    notes += [f"{task} is left out: {printable(reason)}" for task, reason in result["absent"].items()]
    return "\n".join([table(header, rows), "", *notes])
