"""Where a chart's marks go. The report's template turns them into SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

WIDTH, HEIGHT = 460, 210
LEFT, RIGHT, TOP, BOTTOM = 44, WIDTH - 18, 10, HEIGHT - 38  # the plot's edges
MAX_POINTS = 300
CURVES = ("loss", "validation/loss", "validation/mrr")

Ticks = Sequence[tuple[float, str]]
Curves = dict[str, list[tuple[float, float]]]  # (step, value), by key


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[tuple[float, float]]
    colour: int | None  # a model's number; None for a baseline
    dashed: bool = False
    bar_width: float = 0  # with a width, each point is the upper left corner of a bar


@dataclass(frozen=True)
class Chart:
    """In the picture's own coordinates."""

    title: str
    x_label: str
    x_ticks: Ticks
    y_ticks: Ticks
    series: Sequence[Series]


def curve(history: list[dict[str, Any]], key: str) -> list[tuple[float, float]]:
    points = [(line["step"], line[key]) for line in history if math.isfinite(line.get(key, math.nan))]
    return points[:: -(len(points) // MAX_POINTS + 1)][::-1]  # thinned from the end, which must stay


def chart(title: str, x_label: str, series: Sequence[Series], *, x_ticks: Ticks = (), from_zero: bool = False) -> Chart:
    series = [one for one in series if one.points]
    xs = [x + width for one in series for x, _ in one.points for width in (0, one.bar_width)]
    ys = [y for one in series for _, y in one.points]
    y_ticks = round_ticks(min(0, *ys) if from_zero else min(ys), max(ys))
    x_ticks = x_ticks or [tick for tick in round_ticks(0, max(xs)) if tick[0] <= max(xs)]
    x_span, y_span = max(xs) or 1, y_ticks[-1][0] - y_ticks[0][0]

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x / x_span, 1)

    def up(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - y_ticks[0][0]) / y_span, 1)

    placed = [
        Series(
            one.label, [(across(x), up(y)) for x, y in one.points], one.colour, one.dashed, across(one.bar_width) - LEFT
        )
        for one in series
    ]
    return Chart(title, x_label, [(across(x), s) for x, s in x_ticks], [(up(y), s) for y, s in y_ticks], placed)


def round_ticks(low: float, high: float) -> Ticks:
    """Two or more round numbers that enclose the range."""
    rough = ((high - low) or abs(high) or 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first, digits = math.floor(low / step), max(-math.floor(math.log10(step)), 0)
    return [(n * step, f"{n * step:,.{digits}f}") for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
