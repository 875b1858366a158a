"""Times whole llmbatch jobs on one GPU, beside the limit and two peers, and prints the ratios.

Needs PyTorch and Transformers. Options after -- go to llmbatch.
"""

import argparse
import gc
import json
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from common import job_files, whole_job
from common.workloads import VARIANTS, WORKLOADS, Variant, Workload
from peers import compiled, hugging_face, limit

PEERS = {"limit": limit, "compiled": compiled, "transformers": hugging_face}


NOTES = {
    "of_plain": "{:.3f} times the plain job's rate",
    "layers": "{:.0f} layers",
    "dense_tflops": "dense products at {:.0f} TFLOP/s",
    "rows": "{:.0f} rows at once",
    "start_seconds": "{:.1f} s to start",
    "wall_seconds": "{:.1f} s in all",
    "host_gib": "{:.2f} GiB on the host",
    "gpu_busy": "GPU {:.0%} busy",
    "slots_full": "slots {:.0%} full",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", type=Path, default=Path("build/llmbatch"), help="default: %(default)s")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS), help="of each workload")
    add("--json", type=Path, default=Path("build/bench.json"), help="default: %(default)s")
    add("--dry-run", action="store_true", help="tiny sizes on the CPU; the figures mean nothing")
    add("options", nargs="*", help="for llmbatch")
    return parser.parse_args()


def card_bytes(gpu: str) -> int:
    """Not from PyTorch, which must hold none of the card while llmbatch runs."""
    query = ["--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return int(whole_job.run("nvidia-smi", f"--id={gpu}", *query)) * 2**20


def measure_llmbatch(
    program: Path, workload: Workload, options: list[str], variant: Variant
) -> dict[str, float]:
    with job_files.written(workload.with_shape(fp8_block=variant.fp8_block)) as job:
        figures = whole_job.measure(program, job, options + variant.options.split())
    if workload.shape.experts:
        figures["layers"] = workload.shape.layers
    return figures


def print_table(results: dict[str, dict[str, dict[str, float]]]) -> None:
    """A ratio is llmbatch's rate over its line's: in its time of work, and in its whole process."""
    for workload, figures in results.items():
        print(f"\n{workload:20}{'tokens/s':>10}{'ratio, work':>14}{'ratio, wall':>14}")
        ours = figures.get("llmbatch")
        for name, theirs in figures.items():
            line = f"  {name:18}{theirs['rate']:10,.0f}"
            shown = dict(theirs)
            if ours and theirs is not ours:
                line += "".join(f"{ours[k] / theirs['rate']:14.3f}" for k in ("rate", "wall_rate"))
                if name in VARIANTS:
                    shown["of_plain"] = theirs["rate"] / ours["rate"]
            notes = [note.format(shown[key]) for key, note in NOTES.items() if key in shown]
            print(f"{line:58}  {', '.join(notes)}".rstrip())


def main() -> int:
    arguments = parse_arguments()
    device = "cpu" if arguments.dry_run else "cuda"
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if arguments.dry_run:
        workloads = {name: WORKLOADS[name].shrunk() for name in arguments.workloads}
    else:
        memory = card_bytes(first_gpu)
        workloads = {name: WORKLOADS[name].fitted(memory) for name in arguments.workloads}
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if arguments.dry_run else first_gpu
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, dict[str, float]]] = {name: {} for name in workloads}
    report: dict[str, Any] = {"options": arguments.options, "results": results, "failed": []}

    def save() -> None:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")

    def record(workload: str, name: str, measure: Callable[[], dict[str, float]]) -> None:
        """GPU time is dear, so one failure does not cost the other figures."""
        try:
            results[workload][name] = measure()
            print(f"{workload}, {name}: {results[workload][name]['rate']:,.0f}/s", flush=True)
        except Exception:
            traceback.print_exc()
            report["failed"].append(f"{workload}, {name}")
        save()

    # llmbatch goes first, before PyTorch holds any of the GPU's memory.
    program, options = arguments.program.resolve(), [f"--device={device}", *arguments.options]
    for name, workload in workloads.items():
        chosen = {key: VARIANTS[key] for key in workload.variants if key in arguments.variants}
        for label, variant in ({"llmbatch": Variant()} | chosen).items():
            record(name, label, partial(measure_llmbatch, program, workload, options, variant))

    torch.set_grad_enabled(False)
    report["device"] = "CPU, dry run" if arguments.dry_run else torch.cuda.get_device_name()
    report["torch"] = torch.__version__
    save()
    for peer in arguments.peers:
        for name, workload in workloads.items():
            if peer in workload.peers:
                record(name, peer, partial(PEERS[peer].measure, workload))
            gc.collect()
            torch.cuda.empty_cache()

    print(f"\n{report['device']}")
    print_table(results)
    for failure in report["failed"]:
        print(f"failed: {failure}")
    return 1 if report["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
