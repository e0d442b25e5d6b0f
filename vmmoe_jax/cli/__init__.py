"""The `vmmoe` command: argument parsing and printing.

Each command has a module with `add_arguments(parser)` and `render(result)`, whose docstring is its help.
"""

import argparse
import gc
import importlib
import json
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from data_prep.errors import Incomplete, UserError
from data_prep.files import local_path, user_cache
from data_prep.retries import exit_status, first_line
from vmmoe_jax.cli.text import escaped
from vmmoe_jax.registry import import_plugin

COMMANDS = {  # each one's function, in `vmmoe_jax`. It takes the arguments by name, and gives what --json prints
    "demo": "cli.demo:run",
    "prepare": "cli.prepare:run",
    "train": "api:fit",
    "evaluate": "api:evaluate",
    "export": "api:export",
    "generate": "cli.generate:run",
    "decode": "api:decode",
    "train-decoder": "api:train_decoder",
    "train-slots": "studies.slots:run",
    "plan": "api:plan",
    "inspect": "api:inspect",
    "search": "api:search",
    "translate": "studies.translation:run",
    "analogies": "studies.analogies:run",
    "glue": "studies.glue:run",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))  # a glob may have put any file's name among the arguments


def command_parser(name: str) -> argparse.ArgumentParser:
    command = importlib.import_module(f"vmmoe_jax.cli.{name.replace('-', '_')}")
    parser = _Parser(prog=f"vmmoe {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    meaning = "import a module or a .py file that registers parts; may repeat"
    parser.add_argument("--plugin", metavar="MODULE", action="append", default=[], help=meaning)
    parser.set_defaults(command=name, render=command.render)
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


class _Escaping(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escaped(super().format(record))


def set_up_process(command: str, shared_run: Path | None = None) -> None:
    """What a command may decide and a library may not. The user's own environment wins."""
    for package in ("vmmoe_jax", "data_prep"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
        logger.handlers[0].setFormatter(_Escaping())
        logger.setLevel(logging.INFO)
    # When a checkpoint fails, Orbax prints a traceback for each read or write that was under way, and then raises.
    for library in ("absl", "asyncio"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.unraisablehook = _unless_abandoned
    gc.set_threshold(100_000, 20, 100)  # imports and tracing make many objects, and a full collection walks them all
    # Only one process of a job writes this cache, so it must lie where every host, and a new pod, can read it.
    # It holds code, so it lies beside the run: a run that somebody hands over is data alone.
    compiled = f"{local_path(shared_run).resolve()}.compiled" if shared_run else user_cache() / "compiled"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(compiled))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    if command != "train":  # the others may share the GPU with PyTorch, and JAX would claim most of it at once
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def call(args: argparse.Namespace) -> dict[str, Any]:
    for plugin in args.plugin:
        import_plugin(plugin)
    arguments = {key: value for key, value in vars(args).items() if key not in ("command", "render", "json", "plugin")}
    return pkgutil.resolve_name(f"vmmoe_jax.{COMMANDS[args.command]}")(**arguments)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = words[0] if words and words[0] in COMMANDS else overview_parser().parse_args(words[:1] or ["-h"]).name
    # Subparsers cannot take `key=value` words after an option, which intermixed parsing can.
    args = command_parser(name).parse_intermixed_args(words[1:])
    try:
        set_up_process(name, args.out if name == "train" and (args.distributed or args.coordinator) else None)
        with redirect_stdout(sys.stderr):  # stdout is for the result, whatever a library prints
            result = call(args)
    except Incomplete as error:  # the stages before the failure are still worth printing
        result = error.result
    except Exception as error:
        if (status := exit_status(error)) == 1:
            raise
        message = error if isinstance(error, UserError | OSError) else first_line(error)
        print(escaped(f"vmmoe {name}: {message}"), file=sys.stderr)
        return status
    except KeyboardInterrupt:
        print(f"vmmoe {name}: interrupted", file=sys.stderr)
        return 130
    try:
        print(json.dumps(result, allow_nan=False) if args.json else escaped(args.render(result)), flush=True)
    except BrokenPipeError:  # as under `| head`. Python would flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    if "error" in result:
        print(escaped(f"vmmoe {name}: {result['error']}"), file=sys.stderr)
        return 2
    return 0
