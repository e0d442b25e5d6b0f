"""An evaluation as one HTML page that needs nothing beside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from data_prep.errors import UserError
from data_prep.files import write_atomically
from data_prep.space import Space
from vmmoe_jax.evaluation.handoff import require_writable
from vmmoe_jax.evaluation.report import charts, tables
from vmmoe_jax.evaluation.report.charts import Chart, Curves, Series, chart
from vmmoe_jax.evaluation.report.tables import MODES, generation_tables

MARK = '<meta name="generator" content="VMMoE report">'
SAMPLES = 12
LAYERS = 4  # in the heat map


def require_report_place(path: Path) -> None:
    """Only an earlier report, or an empty file, may be replaced."""
    if path.exists():
        opening = b"not a file"
        if path.is_file():
            with path.open("rb") as file:
                opening = file.read(512)
        if opening and MARK.encode() not in opening:
            raise UserError(f"{path} already exists and is not a VMMoE report: choose another file")
    require_writable(path.parent)


def write_report(path: Path, result: dict[str, Any], space: Space, curves: dict[str, Curves]) -> None:
    write_page(
        path,
        "evaluation/report/report.html",
        result=result,
        space=space,
        samples=result.get("samples", [])[:SAMPLES],
        plots=[*_training(result, curves), _recall(result), *_entropy(result)],
        heat=_heat_map(result) if result["experts"] else None,
        generation=generation_tables(result["generation"]) if "generation" in result else [],
        drift=list(_drift(result)),
    )


def write_page(path: Path, template: str, **values: Any) -> None:
    """`template` is named from the top of the package."""
    loader = jinja2.PackageLoader("vmmoe_jax", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.get_template(template).render(tables=tables, frame=charts, **values)
    require_report_place(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page.encode(errors="replace"))


def _training(result: dict[str, Any], curves: dict[str, Curves]) -> Iterator[Chart]:
    losses, ranks = [], []
    for colour, name in enumerate(result["models"]):
        losses.append(Series(f"{name}, validation", curves[name]["validation/loss"], colour))
        losses.append(Series(f"{name}, training", curves[name]["loss"], colour, dashed=True))
        ranks.append(Series(name, curves[name]["validation/mrr"], colour))
    for title, series in (("Loss", losses), ("Validation MRR during training", ranks)):
        if any(one.points for one in series):
            yield chart(title, "step", series)


def _recall(result: dict[str, Any]) -> Chart:
    bands = result["recall_by_context"]
    series = [
        Series(name, list(enumerate(band["models"][name] for band in bands)), colour)
        for colour, name in enumerate(result["models"])
    ]
    series.append(Series("best baseline", list(enumerate(band["best_baseline"] for band in bands)), None))
    # Each band has about twice the last one's length. Its upper end names it, since ranges would collide.
    ticks = [(place, f"≤{band['context'][1]:,}" if place > 1 else str(place + 1)) for place, band in enumerate(bands)]
    return chart(
        "Recall at 10 by context length",
        "concepts read",
        series,
        x_ticks=ticks[:: len(ticks) // 11 + 1],
        from_zero=True,
    )


def _entropy(result: dict[str, Any]) -> Iterator[Chart]:
    series = []
    for colour, (name, run) in enumerate(result["runs"].items()):
        if not run["experts"]:
            continue
        counts = run["experts"]["entropy_histogram"]
        width = (run["experts"]["max_entropy"] or 1) / len(counts)
        series.append(Series(name, [(n * width, count) for n, count in enumerate(counts)], colour, bar_width=width))
    if series:
        yield chart("Documents by expert entropy", "nats; low means collapsed routing", series, from_zero=True)


def _drift(result: dict[str, Any]) -> Iterator[Chart]:
    """Of the first model."""

    def points(line: dict[str, Any]) -> list[tuple[float, float]]:
        return list(enumerate(line["topic_cosine_by_step"], start=1))

    for domain, section in result.get("generation", {}).get("domains", {}).items():
        heads = next(iter(section["models"].values()))["closed_loop"]
        series = [Series("real", points(section["real"]), None)]
        for head, modes in heads.items():
            series += [
                Series(f"{head}, {label}", points(modes[mode]), colour, dashed=head == "mean")
                for colour, (mode, label) in enumerate(MODES.items())
            ]
        yield chart(f"Cosine to the opening's topic: {domain}", "step", series, from_zero=True)


def _heat_map(result: dict[str, Any]) -> dict[str, Any]:
    """Of the first model, in a few layers spread over its depth."""
    load = np.array([domain["experts"]["load"] for domain in result["domains"].values()]).swapaxes(0, 1)
    layers = np.unique(np.linspace(0, len(load) - 1, LAYERS).round().astype(int)).tolist()
    return {
        "layers": {layer + 1: dict(zip(result["domains"], load[layer].tolist(), strict=True)) for layer in layers},
        "experts": load.shape[-1],
        "busiest": float(load[layers].max()) or 1,
    }
