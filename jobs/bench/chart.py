"""Draws run.py's results as an SVG on standard output: each rate as a share of its reference."""

import argparse
from collections.abc import Iterator
from html import escape
from pathlib import Path
from statistics import median

from common import results

SERIES = {
    "llmbatch": ("llmbatch", "#1f6fb2"),
    "compiled": ("Compiled PyTorch", "#e08a1e"),
    "transformers": ("Transformers", "#8a8a8a"),
    "vllm": ("vLLM", "#3d9a50"),
}
LEFT, SPAN, RIGHT, TOP, BAR, GAP = 150, 480, 40, 64, 16, 16


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def draw(device: str, runs: list[results.Run]) -> Iterator[str]:
    groups: dict[str, dict[str, float]] = {}
    for workload in results.medians(runs):
        for name in SERIES:
            if ratios := results.ratios(runs, workload, name, "limit"):
                groups.setdefault(workload, {})[name] = median(ratios)
    series = [SERIES[name] for name in SERIES if any(name in shares for shares in groups.values())]
    bottom = TOP + sum(BAR * len(shares) + GAP for shares in groups.values())
    width, height = LEFT + SPAN + RIGHT, bottom + 20
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">'
    )
    yield box(0, 0, width, height, "white")
    yield text(LEFT, 18, f"Share of the reference on one {device}")
    for index, (label, colour) in enumerate(series):
        yield box(LEFT + 130 * index, 30, 12, 12, colour) + text(LEFT + 130 * index + 18, 40, label)
    for share in (0, 0.25, 0.5, 0.75, 1):
        yield box(LEFT + SPAN * share, TOP - 8, 1, bottom - TOP, "#d0d0d0")
        yield text(LEFT + SPAN * share, bottom + 8, f"{share:g}", "middle")
    y = TOP
    for workload, shares in groups.items():
        yield text(LEFT - 10, y + BAR * len(shares) / 2 + 3, workload, "end")
        for name, share in shares.items():
            yield box(LEFT, y, SPAN * share, BAR - 2, SERIES[name][1])
            yield text(LEFT + SPAN * share + 5, y + 11, f"{share:.2f}")
            y += BAR
        y += GAP
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, nargs="*", default=[Path("build/bench.json")])
    try:
        report = results.merge(parser.parse_args().json)
    except ValueError as error:
        parser.error(str(error))
    print("\n".join(draw(report.device, report.runs)))


if __name__ == "__main__":
    main()
