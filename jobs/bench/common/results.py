"""The timed runs of a benchmark: their file, their medians and their table.

Figures move with the card, so a ratio is only ever taken between two runs of one repeat in one
process of run.py. The medians and spreads are of those ratios.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from common.workloads import VARIANTS

Figures = dict[str, float]

LABELS = {"limit": "reference", "vllm": "vLLM", "vllm-bare": "vLLM, no logprobs"}
NOTES = {
    "of_plain": "{:.3f} times the plain job's rate",
    "layers": "{:.0f} layers",
    "dense_tflops": "dense GEMMs at {:.0f} TFLOP/s",
    "rows": "{:.0f} rows at once",
    "mean_answer": "answers of {:,.0f}",
    "start_seconds": "{:.1f} s to start",
    "wall_seconds": "{:.1f} s in all",
    "host_gib": "{:.2f} GiB on the host",
    "gpu_gib": "{:.1f} GiB on the GPU",
    "planned_gib": "{:.1f} GiB planned",
    "of_planned": "{:.3f} times the plan",
    "gpu_busy": "GPU {:.0%} busy",
    "front_end_busy": "front end {:.0%} busy",
    "slots_full": "slots {:.0%} full",
}


class Run(NamedTuple):
    workload: str
    name: str  # llmbatch, a variant or a peer
    repeat: int
    figures: Figures
    source: str = ""  # the file that it was merged from


@dataclass
class Report:
    device: str
    options: list[str]  # for llmbatch
    torch: str = ""
    runs: list[Run] = field(default_factory=list)
    vllm: list[dict[str, Any]] = field(default_factory=list)  # each start's version and settings
    failed: list[str] = field(default_factory=list)

    def save(self, path: Path) -> None:
        runs = [run._asdict() for run in self.runs]
        whole = asdict(self) | {"results": medians(self.runs), "runs": runs}
        path.write_text(json.dumps(whole, indent=2) + "\n")


def read_runs(saved: dict[str, Any], path: Path) -> list[Run]:
    """A file that lists no runs had one of each."""
    runs = [Run(**run) for run in saved.get("runs", [])] or [
        Run(workload, name, 0, figures)
        for workload, named in saved["results"].items()
        for name, figures in named.items()
    ]
    return [run._replace(source=run.source or str(path)) for run in runs]


def merge(paths: list[Path]) -> Report:
    files = {path: json.loads(path.read_text()) for path in paths}
    first = files[paths[0]]
    report = Report(first["device"], first["options"], first["torch"])
    for path, saved in files.items():
        for key in ("device", "options"):
            if saved[key] != first[key]:
                raise ValueError(f"{path} has the {key} {saved[key]}, and {paths[0]} {first[key]}")
        report.runs += read_runs(saved, path)
        report.vllm += saved.get("vllm", [])
        report.failed += saved["failed"]
    return report


def runs_of(runs: list[Run], workload: str, name: str) -> list[Run]:
    return [run for run in runs if (run.workload, run.name) == (workload, name)]


def medians(runs: list[Run]) -> dict[str, dict[str, Figures]]:
    """By workload, and then by name."""
    table: dict[str, dict[str, Figures]] = {}
    for run in runs:
        alike = [other.figures for other in runs_of(runs, run.workload, run.name)]
        table.setdefault(run.workload, {})[run.name] = {
            key: median(figures[key] for figures in alike if key in figures) for key in run.figures
        }
    return table


def ratios(runs: list[Run], workload: str, over: str, under: str, key: str = "rate") -> list[float]:
    return [
        upper.figures[key] / lower.figures["rate"]
        for upper in runs_of(runs, workload, over)
        for lower in runs_of(runs, workload, under)
        if (upper.source, upper.repeat) == (lower.source, lower.repeat)
    ]


def with_spread(values: list[float], form: str) -> str:
    """The median, and the least and the greatest of several."""
    spread = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{spread}" if values else ""


def table_line(runs: list[Run], workload: str, name: str, figures: Figures) -> str:
    rates = [run.figures["rate"] for run in runs_of(runs, workload, name)]
    line = f"  {LABELS.get(name, name):18}{len(rates):5}{with_spread(rates, ',.0f'):>31}"
    if name != "llmbatch":
        for key in ("rate", "wall_rate"):
            line += f"{with_spread(ratios(runs, workload, 'llmbatch', name, key), '.3f'):>25}"
    if name in VARIANTS and (of_plain := ratios(runs, workload, name, "llmbatch")):
        figures = figures | {"of_plain": median(of_plain)}
    notes = [note.format(figures[key]) for key, note in NOTES.items() if key in figures]
    return f"{line:106}  {', '.join(notes)}".rstrip()


def print_report(report: Report) -> None:
    """A ratio is llmbatch's rate over its line's: in its time of work, and in its whole process."""
    print(f"\n{report.device}")
    for workload, named in medians(report.runs).items():
        print(f"\n{workload:20}{'runs':>5}{'tokens/s':>31}{'ratio, work':>25}{'ratio, wall':>25}")
        for name, figures in named.items():
            print(table_line(report.runs, workload, name, figures))
    for start in report.vllm:
        print(f"\nvLLM for {', '.join(start['workloads'])}: ", end="")
        print(json.dumps({key: value for key, value in start.items() if key != "workloads"}))
    for failure in report.failed:
        print(f"failed: {failure}")
