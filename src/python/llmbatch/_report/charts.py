"""The report's plots, as SVG that takes its colours from the page's style."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from .markup import Markup, tag

_WIDTH, _HEIGHT = 480, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 464, 10, 206
_MOST_BARS = 40


def _round_step(least: float) -> float:
    """The smallest of 1, 2, 5, 10, 20, ... times a power of ten that reaches `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(m * power for m in (1, 2, 5, 10) if m * power >= least * (1 - 1e-9))


def _x(fraction: float) -> float:
    return round(_LEFT + fraction * (_RIGHT - _LEFT), 1)


def _y(fraction: float) -> float:
    return round(_BOTTOM - fraction * (_BOTTOM - _TOP), 1)


def _chart(
    about: str, x_name: str, x_ticks: dict[float, str], y_ticks: dict[float, str], marks: list[str]
) -> Markup:
    """Ticks are placed by their fraction of the axis."""
    frame = [tag("text.name", x_name, x=_x(0.5), y=_HEIGHT - 6)]
    for at, label in y_ticks.items():
        frame.append(tag("line.grid", x1=_LEFT, x2=_RIGHT, y1=_y(at), y2=_y(at)))
        frame.append(tag("text.y", label, x=_LEFT - 8, y=_y(at) + 4))
    frame += [tag("text.x", label, x=_x(at), y=_BOTTOM + 18) for at, label in x_ticks.items()]
    return tag(
        "svg.chart", *frame, *marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=about
    )


def mass_chart(curves: Mapping[str, Sequence[float]], marked: Sequence[int]) -> Markup:
    """Each curve, named by its style, has the mass at K = 1, 2, ...; `marked` are the ticks."""
    octaves = math.log2(max(marked[-1], 2))
    lowest = min(curve[0] for curve in curves.values())
    step = _round_step(max(1 - lowest, 0.01) / 5)
    steps = max(1, math.ceil((1 - lowest) / step - 1e-9))
    marks: list[str] = []
    for style, curve in curves.items():
        points = [
            (_x(math.log2(k) / octaves), _y(1 - (1 - mass) / (steps * step)))
            for k, mass in enumerate(curve, 1)
        ]
        marks.append(tag(f"polyline.{style}", points=" ".join(f"{x},{y}" for x, y in points)))
        marks += [
            tag(f"circle.{style}", cx=points[k - 1][0], cy=points[k - 1][1], r=3) for k in marked
        ]
    # The last K need not be a power of two, and then its label could run into the one before.
    labelled = [k for k in marked if k == marked[-1] or k * 1.5 < marked[-1]]
    x_ticks = {math.log2(k) / octaves: str(k) for k in labelled}
    y_ticks = {1 - i / steps: f"{100 * (1 - i * step):.4g}%" for i in range(steps + 1)}
    return _chart("Probability mass against K", "K, the entries kept", x_ticks, y_ticks, marks)


def histogram(groups: Mapping[str, ArrayLike], x_name: str, unit: str, finest: float) -> Markup:
    """The share of all values by bin, with the groups stacked. A group's name is its style."""
    largest = max(float(np.max(values, initial=0)) for values in groups.values())
    width = _round_step(max(largest / _MOST_BARS, finest))
    tick = _round_step(max(largest / 7, width))
    end = (largest // tick + 1) * tick
    edges = np.arange(math.ceil(end / width - 1e-9) + 1) * width
    counts = {name: np.histogram(values, edges)[0] for name, values in groups.items()}
    totals = np.sum(list(counts.values()), axis=0)
    step = _round_step(totals.max() / totals.sum() / 5)
    steps = math.ceil(totals.max() / totals.sum() / step - 1e-9)
    full = steps * step * totals.sum()

    marks: list[str] = []
    for i in np.flatnonzero(totals):
        below, left, right = 0, _x(edges[i] / edges[-1]), _x(edges[i + 1] / edges[-1])
        for name, by_bin in counts.items():
            if count := int(by_bin[i]):
                hint = f"{edges[i]:g} to under {edges[i + 1]:g}: {count:,} {unit}"
                hint += f" ({name})" if len(groups) > 1 else ""
                top, height = _y((below + count) / full), _y(0) - _y(count / full)
                size = {"width": round(right - left - 1, 1), "height": round(max(height, 0.5), 1)}
                marks.append(tag(f"rect.{name}", tag("title", hint), x=left, y=top, **size))
                below += count
    x_ticks = {i * tick / edges[-1]: f"{i * tick:,g}" for i in range(round(end / tick) + 1)}
    y_ticks = {i / steps: f"{100 * i * step:.3g}%" for i in range(steps + 1)}
    return _chart(f"Share of {unit} by {x_name}", x_name, x_ticks, y_ticks, marks)


def share_bar(counts: Mapping[str, int]) -> Markup:
    """One bar, split by the counts. A count's name is its style."""
    total, before, marks = sum(counts.values()), 0, []
    for name, count in counts.items():
        left, width = f"{before / total:.3%}", f"{count / total:.3%}"
        marks.append(tag(f"rect.{name}", x=left, width=width, height="100%"))
        before += count
    return tag("svg.shares", *marks, aria_hidden="true")
