"""Times whole llmbatch jobs on one GPU, beside a reference and its peers, and prints the ratios.

Needs PyTorch and Transformers, and takes vLLM as a peer where it is installed. Options after -- go
to llmbatch.
"""

import argparse
import gc
import json
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from common import job_files, results, whole_job
from common.checkpoint import WEIGHTS_FILE, can_be_written, checkpoint_bytes, write_checkpoint
from common.deepseek import deepseek_workloads
from common.results import Figures, Report, Run
from common.teachers import TEACHER_WORKLOADS, Teacher
from common.workloads import (
    BOTH_VLLMS,
    VARIANTS,
    WORKLOADS,
    Setup,
    Shape,
    Variant,
    Workload,
    by_setup,
)
from peers import hugging_face, limit, vllm_peer

ALL_WORKLOADS = WORKLOADS | TEACHER_WORKLOADS | deepseek_workloads()
PYTORCH_PEERS = {"limit": limit, "transformers": hugging_face}
SPARE_DISK_BYTES = 4 * 2**30
DRY_RUN_CARD_BYTES = 80 * 2**30


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", type=Path, default=Path("build/llmbatch"), help="default: %(default)s")
    add("--workloads", nargs="+", choices=ALL_WORKLOADS, default=list(ALL_WORKLOADS))
    add(
        "--peers", nargs="*", choices=[*PYTORCH_PEERS, *BOTH_VLLMS], help="`limit` is the reference"
    )
    add("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS), help="of each workload")
    add("--repeats", type=positive, help="runs of each; default: three of the headline ones")
    add("--checkpoints", type=Path, metavar="DIR", help="keep the random ones here for next time")
    add("--vllm-python", default=sys.executable, help="the Python that has vLLM")
    add("--vllm-settings", type=json.loads, default={}, help="JSON for LLM(), over those chosen")
    add("--json", type=Path, default=Path("build/bench.json"), help="default: %(default)s")
    add("--merge", type=Path, nargs="+", metavar="JSON", help="join earlier results; run nothing")
    add("--dry-run", action="store_true", help="tiny sizes on the CPU; the figures mean nothing")
    add("options", nargs="*", help="for llmbatch")
    arguments = parser.parse_args()
    if arguments.merge or (arguments.peers is not None and "vllm" not in arguments.peers):
        return arguments
    has_vllm = arguments.dry_run or vllm_peer.is_installed(arguments.vllm_python)
    if arguments.peers is None:
        arguments.peers = [*PYTORCH_PEERS, *BOTH_VLLMS * has_vllm]
        if not has_vllm:
            print(f"{arguments.vllm_python} has no vLLM, so it is no peer", file=sys.stderr)
    elif not has_vllm:
        parser.error(f"{arguments.vllm_python} has no vLLM; see --vllm-python")
    return arguments


def ask_card(gpu: str, what: str) -> str:
    """Not through PyTorch, which must hold none of the card while llmbatch or vLLM runs."""
    query = [f"--query-gpu={what}", "--format=csv,noheader,nounits"]
    return whole_job.run("nvidia-smi", f"--id={gpu}", *query).strip()


@contextmanager
def shared_model(shape: Shape, positions: int, kept: Path | None) -> Iterator[tuple[Path, bool]]:
    """A model's folder, and whether it has weights. A GPU's speed depends on the values that it
    multiplies, so each side makes its own only where a checkpoint cannot be written."""
    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-") as name:
        size = checkpoint_bytes(shape)
        folder = (kept or Path(name)) / f"{shape.family}-{size}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(shape.config(positions)))
        weights = folder / WEIGHTS_FILE
        has_room = shutil.disk_usage(folder).free > size + SPARE_DISK_BYTES
        if not weights.exists() and has_room and can_be_written(shape):
            write_checkpoint(folder, shape)
        yield folder, weights.exists()


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        os.environ["CUDA_VISIBLE_DEVICES"] = "" if arguments.dry_run else gpu
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        chosen = {name: self.narrowed(ALL_WORKLOADS[name]) for name in arguments.workloads}
        self.lengths: vllm_peer.Lengths = {}
        if arguments.dry_run:
            device, self.card_bytes = "CPU, dry run", DRY_RUN_CARD_BYTES
            self.workloads = {name: one.shrunk() for name, one in chosen.items()}
        else:
            device = ask_card(gpu, "name")
            self.card_bytes = int(ask_card(gpu, "memory.total")) * 2**20
            self.workloads = {name: self.fitted(one) for name, one in chosen.items()}
        self.report = Report(device, arguments.options, str(torch.__version__))

    def fitted(self, workload: Workload) -> Workload:
        if isinstance(workload.shape, Teacher):
            # With less room, vLLM would run the rows in two batches and llmbatch in one.
            share = vllm_peer.DEFAULT_UTILIZATION if "vllm" in workload.peers else 1
            return replace(workload, shape=workload.shape.fitted(int(share * self.card_bytes)))
        return workload.fitted(self.card_bytes)

    def narrowed(self, workload: Workload) -> Workload:
        arguments = self.arguments
        return replace(
            workload,
            runs=arguments.repeats or workload.runs,
            peers=tuple(peer for peer in workload.peers if peer in arguments.peers),
            variants=tuple(name for name in workload.variants if name in arguments.variants),
        )

    def record(self, workload: str, name: str, repeat: int, measure: Callable[[], Figures]) -> None:
        """GPU time is dear, so one failure does not cost the other figures."""
        try:
            figures = measure()
            self.report.runs.append(Run(workload, name, repeat, figures))
            print(f"{workload}, {name}: {figures['rate']:,.0f}/s", flush=True)
        except Exception:
            traceback.print_exc()
            self.report.failed.append(f"{workload}, {name}")
        self.report.save(self.arguments.json)

    def measure_job(
        self, workload: Workload, variant: Variant, repeat: int, model: Path | None
    ) -> Figures:
        wants_lengths = workload.same_lengths and "vllm" in workload.peers and variant == Variant()
        lengths = self.lengths.setdefault((workload, repeat), []) if wants_lengths else None
        options = [f"--device={'cpu' if self.arguments.dry_run else 'cuda'}"]
        options += self.arguments.options
        program = self.arguments.program.resolve()
        workload = workload.with_shape(fp8_block=variant.fp8_block)
        with job_files.written(workload, repeat, None if variant.fp8_block else model) as job:
            timed = whole_job.on_own_output(program, job, options) if variant.reads_output else job
            figures = whole_job.measure(program, timed, options + variant.options.split(), lengths)
            if workload.checks_plan:
                planned = whole_job.planned_gib(program, job, options, self.card_bytes)
                figures["planned_gib"] = planned
                if "gpu_gib" in figures:
                    figures["of_planned"] = figures["gpu_gib"] / planned
        if workload.shape.experts or isinstance(workload.shape, Teacher):
            figures["layers"] = workload.shape.layers
        return figures

    def run_llmbatch(self, workloads: dict[str, Workload], model: Path | None = None) -> None:
        for name, workload in workloads.items():
            variants = {label: VARIANTS[label] for label in workload.variants}
            for repeat in range(workload.runs):
                # A variant runs once, beside the first.
                for label, variant in (
                    {"llmbatch": Variant()} | ({} if repeat else variants)
                ).items():
                    measure = partial(self.measure_job, workload, variant, repeat, model)
                    self.record(name, label, repeat, measure)

    def run_beside_vllm(self, setup: Setup, workloads: dict[str, Workload]) -> None:
        arguments = self.arguments
        chosen: dict[str, Any] = vllm_peer.settings(setup, [*workloads.values()], self.card_bytes)
        chosen |= arguments.vllm_settings
        with shared_model(setup.shape, chosen["max_model_len"], arguments.checkpoints) as (
            folder,
            has_weights,
        ):
            self.run_llmbatch(workloads, folder if has_weights else None)
            load_format = "auto" if has_weights else "dummy"
            chosen = {"model": str(folder), "load_format": load_format} | chosen
            if arguments.dry_run:
                tasks = sum(1 for _ in vllm_peer.tasks(workloads, self.lengths))
                print(f"vLLM needs a GPU. It would run {tasks} tasks with {json.dumps(chosen)}")
                return
            python = arguments.vllm_python
            vllm_peer.measure(python, chosen, workloads, self.lengths, self.report)
        self.report.save(arguments.json)

    def run_pytorch_peer(self, peer: str) -> None:
        torch.set_grad_enabled(False)
        for name, workload in self.workloads.items():
            if peer in workload.peers:
                self.record(name, peer, 0, partial(PYTORCH_PEERS[peer].measure, workload))
                gc.collect()
                torch.cuda.empty_cache()

    def run(self) -> Report:
        """The peers in this process go last, since PyTorch keeps some of the GPU's memory."""
        peers, everything = self.arguments.peers, self.workloads.items()
        beside_vllm = {n: w for n, w in everything if "vllm" in w.peers}
        self.run_llmbatch({name: one for name, one in everything if name not in beside_vllm})
        for setup, workloads in by_setup(beside_vllm).items():
            self.run_beside_vllm(setup, workloads)
        for peer in peers:
            if peer in PYTORCH_PEERS:
                self.run_pytorch_peer(peer)
        return self.report


def main() -> int:
    arguments = parse_arguments()
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    if arguments.merge:
        try:
            report = results.merge(arguments.merge)
        except (OSError, ValueError) as error:
            sys.exit(f"cannot merge: {error}")
    else:
        report = Benchmark(arguments).run()
    report.save(arguments.json)
    results.print_report(report)
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
