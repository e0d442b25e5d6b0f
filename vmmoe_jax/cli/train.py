"""Train a model on a data set. The same command again resumes."""

import argparse
from pathlib import Path
from typing import Any


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a preset, such as tiny, cpu or gpu, or a YAML file")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=500")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--data", type=Path, required=True, help="a data set from `vmmoe prepare`")
    parser.add_argument("--out", metavar="RUN", type=Path, required=True, help="the run's folder")
    parser.add_argument("--init", metavar="RUN_OR_BUNDLE", type=Path, help="fine-tune: start from these weights")
    parser.add_argument("--profile", action="store_true", help="trace five early steps, for TensorBoard's profile tab")
    group = parser.add_argument_group("many processes")
    group.add_argument("--distributed", action="store_true", help="find the others through the TPU pod, GKE or Slurm")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="or by hand: where process 0 listens")
    group.add_argument("--processes", metavar="N", type=int, help="with --coordinator")
    group.add_argument("--process-id", metavar="I", type=int, help="with --coordinator: 0 to N-1")
    group.add_argument(
        "--peer-timeout", metavar="SECONDS", type=int, default=100, help="a silent peer is dead (default: 100)"
    )


def render(result: dict[str, Any]) -> str:
    lines = [f"{result['run']}: step {result['step']} of {result['config']['train.steps']}"]
    if last := result["last"]:
        lines.append(f"Last logged: loss {last['loss']:.3f}, {last['concepts_per_second']:,.0f} concepts/s")
    if best := result["best"]:
        scores = ", ".join(f"{n} {best[f'validation/{n}']:.3f}" for n in ("cosine", "mrr") if f"validation/{n}" in best)
        lines.append(f"Best on validation batches: step {best['step']}, {scores}")
    return "\n".join(lines)
