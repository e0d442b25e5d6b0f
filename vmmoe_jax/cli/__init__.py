"""The `vmmoe` command: argument parsing and printing.

Each command is a module with `add_arguments(parser)`, `run(args)`, which returns what `--json` prints, and
`render(result)`, which gives the same as text. Its docstring is its help. Heavy imports stay inside `run`.
"""

import argparse
import importlib
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from data_prep.errors import UserError
from data_prep.files import user_cache

COMMANDS = (
    "demo",
    "prepare",
    "train",
    "evaluate",
    "export",
    "generate",
    "decode",
    "train-decoder",
    "train-slots",
    "plan",
    "inspect",
    "search",
    "translate",
    "analogies",
    "glue",
)


def command_parser(name: str) -> argparse.ArgumentParser:
    command = importlib.import_module(f"vmmoe_jax.cli.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(prog=f"vmmoe {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    parser.set_defaults(command=command)
    return parser


def overview_parser() -> argparse.ArgumentParser:
    summaries = [f"  {name:<15}{str(command_parser(name).description).splitlines()[0]}" for name in COMMANDS]
    parser = argparse.ArgumentParser(
        prog="vmmoe",
        description="Mixture-of-experts models that predict the next concept.",
        epilog="commands:\n" + "\n".join(summaries),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", metavar="COMMAND", choices=COMMANDS, help="see `vmmoe COMMAND --help`")
    return parser


def _unless_abandoned(unraisable: "sys.UnraisableHookArgs") -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def set_up_process(command: str) -> None:
    """What a command may decide and a library may not. The user's own environment wins."""
    for package in ("vmmoe_jax", "data_prep"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
        logger.setLevel(logging.INFO)
    # When a checkpoint fails, Orbax prints a traceback for each read or write that was under way, and then raises.
    for library in ("absl", "asyncio"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.unraisablehook = _unless_abandoned
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(user_cache() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    if command != "train":  # the others may share the GPU with PyTorch, and JAX would claim most of it at once
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def refuse_urls(args: argparse.Namespace) -> None:
    """`gs://bucket/run` would become a local folder named `gs:`, which is lost with the machine."""
    for value in vars(args).values():
        if isinstance(value, Path) and re.match(r"[a-z][a-z0-9]+:/", str(value)):
            url = str(value).replace(":/", "://", 1)
            raise UserError(f"{url} is not a path on this machine: mount the bucket, as the scripts in launch/ do")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = words[0] if words and words[0] in COMMANDS else overview_parser().parse_args(words[:1] or ["-h"]).name
    # Subparsers cannot take `key=value` words after an option, which intermixed parsing can.
    args = command_parser(name).parse_intermixed_args(words[1:])
    set_up_process(name)
    try:
        refuse_urls(args)
        with redirect_stdout(sys.stderr):  # stdout is for the result, whatever a library prints
            result = args.command.run(args)
    except (UserError, OSError) as error:
        print(f"vmmoe {name}: {error}", file=sys.stderr)
        return getattr(error, "status", 2)
    except KeyboardInterrupt:
        print(f"vmmoe {name}: interrupted", file=sys.stderr)
        return 130
    print(json.dumps(result, allow_nan=False) if args.json else args.command.render(result), flush=True)
    if "error" in result:  # a late stage failed, and the earlier ones were still worth printing
        print(f"vmmoe {name}: {result['error']}", file=sys.stderr)
        return 2
    return 0
