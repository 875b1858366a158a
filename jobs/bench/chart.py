"""Draws run.py's results as an SVG on standard output: llmbatch's rate over vLLM's."""

import argparse
from collections.abc import Iterator
from html import escape
from pathlib import Path
from statistics import median

from common import results

LEFT, UNIT, RIGHT, TOP, BAR, GAP = 150, 240, 60, 40, 16, 6


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def draw(device: str, runs: list[results.Run]) -> Iterator[str]:
    bars = {
        workload: median(ratios)
        for workload in results.medians(runs)
        if (ratios := results.ratios(runs, workload, "llmbatch", "vllm"))
    }
    bottom = TOP + len(bars) * (BAR + GAP)
    width, height = LEFT + round(UNIT * max([1, *bars.values()])) + RIGHT, bottom + 20
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">'
    )
    yield box(0, 0, width, height, "white")
    yield text(LEFT, 18, f"llmbatch's rate over vLLM's, with 64 logprobs, on one {device}")
    for index, (workload, ratio) in enumerate(bars.items()):
        y = TOP + index * (BAR + GAP)
        yield text(LEFT - 10, y + 12, workload, "end")
        yield box(LEFT, y, UNIT * ratio, BAR, "#1f6fb2")
        yield text(LEFT + UNIT * max(ratio, 1) + 5, y + 12, f"{ratio:.2f}")
    yield box(LEFT + UNIT, TOP - 8, 1, bottom - TOP + 8, "#e08a1e")
    yield text(LEFT + UNIT, bottom + 14, "vLLM", "middle")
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
