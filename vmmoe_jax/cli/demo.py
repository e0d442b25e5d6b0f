"""Prepare, train, evaluate, export and generate, on the text that comes with Python."""

import argparse
import logging
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from data_prep.files import local_path
from vmmoe_jax import api
from vmmoe_jax.allocator import use_one_arena
from vmmoe_jax.cli import call, command_parser, evaluate, generate

log = logging.getLogger(__name__)

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SOURCES = ("prose=stdlib:reference", "prose=stdlib:docstrings", "code=stdlib:source")
CONCEPTS = 15_000
REPORT = "report.html"
PRESET = "demo"
OPENINGS = (
    ("prose", "When an exception is raised, the interpreter searches for a handler."),
    ("prose", "Open a connection to the server."),
    ("code", "def close(self):"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", type=Path, nargs="?", default=Path("vmmoe-demo"), help="(default: vmmoe-demo)"
    )


def _vmmoe(*words: object) -> dict[str, Any]:
    """Runs a command as a user would type it, and shows it."""
    name, *arguments = map(str, words)
    log.info("\n$ %s", shlex.join(["vmmoe", name, *arguments]))
    return call(command_parser(name).parse_intermixed_args(arguments))


def run(folder: Path) -> dict[str, Any]:
    use_one_arena()
    data, run, bundle = (local_path(folder).absolute() / name for name in ("data", "run", "bundle"))
    result: dict[str, Any] = {"folder": str(folder)}
    result["data"] = _vmmoe("prepare", *SOURCES, "--out", data, "--encoder", ENCODER, "--max-concepts", CONCEPTS)
    result["train"] = _vmmoe("train", PRESET, "--data", data, "--out", run)
    result["evaluation"] = _vmmoe("evaluate", run, "--data", data, "--rollouts", 0, "--report", folder / REPORT)
    result["bundle"] = _vmmoe("inspect", bundle) if bundle.exists() else _vmmoe("export", run, "--out", bundle)
    model = api.load(bundle, data=data)
    result["continuations"] = [model.continue_text(text, steps=4, domain=tag) for tag, text in OPENINGS]
    return result


def render(result: dict[str, Any]) -> str:
    use_one_arena()
    data, run, bundle = (shlex.quote(str(Path(result["folder"], name))) for name in ("data", "run", "bundle"))
    commands = [
        "Try next:",
        *(
            []
            if shutil.which("vmmoe")
            else [f"source {shlex.quote(os.path.relpath(Path(sys.prefix, 'bin/activate')))}"]
        ),
        f'vmmoe generate {bundle} "Read the file line by line." --data {data}',
        f"tensorboard --logdir {run}",
        f"vmmoe prepare YOUR_TEXTS --out data --encoder {ENCODER}",
        "vmmoe train cpu --data data --out run",
    ]
    evaluation = dict(result["evaluation"])
    report = f"Open {evaluation.pop('report')} in a browser for the plots and samples."
    sections = [evaluate.render(evaluation), *map(generate.render, result["continuations"])]
    return "\n" + "\n\n".join([*sections, "\n  ".join(commands), report])
