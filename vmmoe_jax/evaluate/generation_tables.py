"""An evaluation's `generation` part as tables, for the terminal and the report alike."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vmmoe_jax.evaluate.wording import difference

MODES = {"teacher_forced": "teacher-forced", "quantised": "quantised", "raw": "raw"}
_RIVALS = {"forward_only": "forward only", "interpolation": "interpolation", "markov_bridge": "Markov bridge"}


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]  # each starts with its label
    note: str


def generation_tables(generation: dict[str, Any]) -> list[Table]:
    tables = _closed_loop(generation), _one_step(generation), _middles(generation)
    return [table for table in tables if table.rows]


def _parts(generation: dict[str, Any], part: str) -> Iterator[tuple[str, Any]]:
    for domain, section in generation["domains"].items():
        for name, figures in section["models"].items():
            if part in figures:
                yield f"{domain}, {name}" if len(section["models"]) > 1 else domain, figures[part]


def _closed_loop(generation: dict[str, Any]) -> Table:
    lines: list[tuple[str, dict[str, Any]]] = []
    for domain, section in generation["domains"].items():
        lines.append((f"{domain}: {section['rollouts']} real", section["real"]))
        for name, figures in section["models"].items():
            who = f"{name}, " if len(section["models"]) > 1 else ""
            for head, modes in figures["closed_loop"].items():
                lines += [(f"  {who}{head}, {MODES[mode]}", line) for mode, line in modes.items()]
    judged = any(line["coherence"] is not None for _, line in lines)

    def row(label: str, line: dict[str, Any]) -> list[str]:
        shares = [_figure(line[key], ".0%") for key in ("loop_rate", "distinct_share", "nearer_own_opening")]
        spreads = ["{1:.2f} ({0:.2f}-{2:.2f})".format(*line[key]) for key in ("step_cosine", "nearest_distance")]
        return [label, *shares, f"{line['topic_cosine']:.2f}", *spreads, *[_figure(line["coherence"], ".2f")] * judged]

    headings = [
        "loops",
        "distinct",
        "own topic",
        "topic cos",
        "step cosine",
        "to nearest real",
        *["coherence"] * judged,
    ]
    how = "decoded and encoded again" if generation["decoded"] else "snapped to training concepts"
    note = f"Good is near the real line. Brackets hold the 10th to 90th percentiles. Quantised outputs are {how}."
    return Table("32 steps on", headings, [row(*line) for line in lines], note)


def _one_step(generation: dict[str, Any]) -> Table:
    rows = [
        [f"{label}, {head.replace('_', ' ')}", *(f"{value:.3f}" for value in figures[head].values())]
        for label, figures in _parts(generation, "one_step")
        for head in ("sample", "mean", "unstretched_mean", "real")
    ]
    note = "A lower energy score is better. The other two are cosines, after quantising."
    return Table("one step on", ["energy score", "round trip to itself", "to the truth"], rows, note)


def _middles(generation: dict[str, Any]) -> Table:
    rows = [
        [
            label,
            str(figures["opening"]),
            f"{figures['spans']:,}",
            f"{figures['mrr']['with_ending']:.3f}",
            *(f"{figures['mrr'][rival]:.3f} {difference(figures['against'][rival])}" for rival in _RIVALS),
        ]
        for label, openings in _parts(generation, "middles")
        for figures in openings
    ]
    note = "MRR of 4 hidden concepts between a given opening and ending. Beside each rival is the model's lead."
    return Table("to an ending", ["opening", "spans", "with ending", *_RIVALS.values()], rows, note)


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
