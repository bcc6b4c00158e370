"""From series of values by step to the coordinates that the template draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

LEFT, RIGHT, TOP, BOTTOM = 46, 352, 14, 150
_MOST_POINTS = 300


@dataclass(frozen=True)
class Series:
    """`style` is the CSS class of its member or run."""

    name: str
    style: str
    values: dict[int, float]
    dotted: bool = False


class Span(NamedTuple):
    """Steps that belong to a member or a run. One that starts where it ends is drawn as a line."""

    name: str
    style: str
    start: float
    end: float


class Point(NamedTuple):
    x: float
    y: float
    when: str
    value: str


@dataclass(frozen=True)
class Chart:
    """In SVG units. A tick is (position, label)."""

    title: str
    dots_are: str
    curves: Sequence[tuple[Series, Sequence[Point]]]
    bands: Sequence[Span]
    kept: Sequence[Span]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    frame: tuple[int, int, int, int] = (LEFT, RIGHT, TOP, BOTTOM)

    @property
    def readings(self) -> list[tuple[str, str, bool, Sequence[Point]]]:
        """What the page shows under the pointer."""
        return [(series.name, series.style, series.dotted, points) for series, points in self.curves]


def chart_of(
    title: str,
    many: Sequence[Series],
    dots_are: str = "",
    bands: Sequence[Span] = (),
    kept: Sequence[Span] = (),
) -> Chart | None:
    """None if there is nothing to draw."""
    drawn = [(series, _points(series)) for series in many if series.values]
    if not drawn:
        return None
    xs = [point.x for _, points in drawn for point in points]
    xs += [edge for span in (*bands, *kept) for edge in (span.start, span.end)]
    ys = [point.y for _, points in drawn for point in points]
    first, last = min(xs), max(max(xs), min(xs) + 1)
    x_ticks = [x for x in _round_numbers(first, last, 8) if first <= x <= last and x == int(x)]
    y_ticks = _round_numbers(min(ys), max(ys), 6)

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (x - first) / (last - first), 1)

    def down(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    def placed(spans: Sequence[Span]) -> list[Span]:
        return [span._replace(start=across(span.start), end=across(span.end)) for span in spans]

    return Chart(
        title,
        dots_are if any(series.dotted for series, _ in drawn) else "",
        [(series, [p._replace(x=across(p.x), y=down(p.y)) for p in points]) for series, points in drawn],
        placed(bands),
        placed(kept),
        [(across(x), f"{x:,.0f}") for x in x_ticks],
        [(down(y), f"{y:g}") for y in y_ticks],
    )


def _points(series: Series) -> list[Point]:
    """A long curve is averaged in even stretches."""
    steps = sorted(series.values)
    size = math.ceil(len(steps) / _MOST_POINTS)
    points = []
    for stretch in (steps[start : start + size] for start in range(0, len(steps), size)):
        mean = fmean(series.values[step] for step in stretch)
        when = f"mean of steps {stretch[0]:,} to {stretch[-1]:,}" if stretch[1:] else f"step {stretch[0]:,}"
        points.append(
            Point(fmean(stretch), mean, when, f"{mean:,.0f}" if abs(mean) >= 1e3 else f"{mean:.4g}")
        )
    return points


def _round_numbers(low: float, high: float, most_gaps: int) -> list[float]:
    """Evenly spaced ones that span the range."""
    if high - low <= 1e-3 * max(abs(low), abs(high), 1e-6):
        low, high = min(low, 0), max(high, 1)
    rough = (high - low) / most_gaps
    magnitude = 10 ** math.floor(math.log10(rough))
    step = next(magnitude * factor for factor in (1, 2, 5, 10, 20) if magnitude * factor >= rough)
    return [
        round(i * step, 12) for i in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    ]
