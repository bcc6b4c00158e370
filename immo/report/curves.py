"""Learning curves, from a run's metrics to coordinates that the template draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from immo.utils.files import Record

Point = tuple[float, float]

LEFT, RIGHT, TOP, BOTTOM = 40, 352, 8, 150
_MOST_POINTS = 300
_PPO_METRICS = {
    "reward": "PPO reward",
    "kl": "KL from the SFT weights",
    "entropy": "Entropy",
    "clip_fraction": "Clip fraction",
    "explained_variance": "Explained variance",
    "reply_length": "Reply length",
    "unparsed_rate": "Unparsed rate",
}


@dataclass(frozen=True)
class Series:
    member: str
    points: Sequence[Point]


@dataclass(frozen=True)
class Chart:
    """In SVG units. A band is (member, left, right); a tick is (position, label)."""

    title: str
    dots_are: str
    lines: Sequence[Series]
    dots: Sequence[Series]
    bands: Sequence[tuple[str, float, float]]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    frame: tuple[int, int, int, int] = (LEFT, RIGHT, TOP, BOTTOM)


def sft_charts(metrics: Sequence[Record]) -> list[Chart]:
    records = [record for record in metrics if record.get("stage") == "sft" and "member" in record]
    charts = []
    for member in dict.fromkeys(record["member"] for record in records):
        own = [record for record in records if record["member"] == member]
        loss, held_out = (Series(member, _points(own, key)) for key in ("loss", "held_out_loss"))
        charts.append(_chart(f"SFT loss: {member}", [loss], [held_out], "held out"))
    return [chart for chart in charts if chart]


def ppo_charts(metrics: Sequence[Record]) -> list[Chart]:
    """One line and one band for each epoch, in its active member's colour."""
    records = [record for record in metrics if record.get("stage") == "ppo" and "step" in record]
    steps = sorted({record["step"]: record for record in records if "reward" in record}.items())
    epochs = [
        (member, [record for _, record in epoch])
        for (_, member), epoch in groupby(steps, lambda item: (item[1]["epoch"], item[1]["member"]))
    ]
    bands = [(member, own[0]["step"] - 1, own[-1]["step"]) for member, own in epochs]
    validation = [Series("", _points(records, "val_accuracy"))]
    charts = [
        _chart(
            title,
            [Series(member, _points(own, key)) for member, own in epochs],
            validation if key == "reward" else [],
            "validation accuracy",
            bands,
        )
        for key, title in _PPO_METRICS.items()
    ]
    return [chart for chart in charts if chart]


def _points(records: Sequence[Record], key: str) -> list[Point]:
    """A step that a resumed run repeated counts once. Long curves are averaged in even stretches."""
    values = {
        r["step"]: r[key] for r in records if isinstance(r.get(key), int | float) and math.isfinite(r[key])
    }
    points = sorted(values.items())
    size = max(1, math.ceil(len(points) / _MOST_POINTS))
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in stretch), fmean(y for _, y in stretch)) for stretch in stretches]


def _chart(
    title: str,
    lines: Sequence[Series],
    dots: Sequence[Series],
    dots_are: str,
    bands: Sequence[tuple[str, float, float]] = (),
) -> Chart | None:
    points = [point for series in (*lines, *dots) for point in series.points]
    if not points:
        return None
    xs = [x for x, _ in points] + [edge for _, *edges in bands for edge in edges]
    first, last = min(xs), max(max(xs), min(xs) + 1)
    y_ticks = _round_numbers(min(y for _, y in points), max(y for _, y in points))
    x_ticks = [x for x in _round_numbers(first, last) if first <= x <= last and x == int(x)]

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (x - first) / (last - first), 1)

    def down(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    def placed(many: Sequence[Series]) -> list[Series]:
        return [Series(s.member, [(across(x), down(y)) for x, y in s.points]) for s in many if s.points]

    return Chart(
        title,
        dots_are,
        placed(lines),
        placed(dots),
        [(member, across(start), across(end)) for member, start, end in bands],
        [(across(x), f"{x:,.0f}") for x in x_ticks],
        [(down(y), f"{y:.4g}") for y in y_ticks],
    )


def _round_numbers(low: float, high: float) -> list[float]:
    """A few evenly spaced ones that span the range."""
    if high - low <= 1e-3 * max(abs(low), abs(high), 1e-6):
        low, high = min(low, 0), max(high, 1)
    rough = (high - low) / 4
    magnitude = 10 ** math.floor(math.log10(rough))
    step = next(magnitude * factor for factor in (1, 2, 5, 10, 20) if magnitude * factor >= rough)
    return [
        round(i * step, 12) for i in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    ]
