"""Times a whole llmbatch job, from the start of its process to its verified file."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from common.job_files import Job

TIME_LINE = re.compile(r"time: ([\d.]+) s to start, ([\d.]+) s of work")
SLOTS_LINE = re.compile(r"([\d.]+)% of its (?:[\d,]+ slots|rows)")


def run(*command: str) -> str:
    """Returns what the command printed."""
    return run_watched(*command)[0]


def run_watched(*command: str) -> tuple[str, float]:
    """Also returns its peak resident memory in GiB. wait4() would count this process's too."""
    peak_kib = 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kib = max([peak_kib, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.02)
        log.seek(0)
        said = log.read()
    if process.returncode != 0:
        raise RuntimeError(f"{command[0]} gave {process.returncode}:\n{said}")
    return said, peak_kib / 2**20


class Sample(NamedTuple):
    when: float
    busy: float  # the share of the time that a kernel was running
    used_gib: float


def start_and_work_seconds(log: str) -> tuple[float, float]:
    if not (times := TIME_LINE.search(log)):
        raise RuntimeError("the job's summary gives no time")
    return float(times[1]), float(times[2])


@contextmanager
def gpu_activity() -> Iterator[list[Sample]]:
    """The list is filled on the way out."""
    samples: list[Sample] = []
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not gpu:
        yield samples
        return
    query = ["--query-gpu=timestamp,utilization.gpu,memory.used", "--format=csv,noheader,nounits"]
    command = ["nvidia-smi", f"--id={gpu}", *query, "--loop-ms=250"]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=log) as watcher:
            try:
                yield samples
            finally:
                watcher.terminate()
        log.seek(0)
        for when, percent, mib in re.findall(r"(.+), (\d+), (\d+)\n", log.read()):
            moment = datetime.strptime(when, "%Y/%m/%d %H:%M:%S.%f").astimezone()
            samples.append(Sample(moment.timestamp(), int(percent) / 100, int(mib) / 2**10))


def busy_share(samples: list[Sample], end: float, seconds: float) -> dict[str, float]:
    """As a figure, if gpu_activity() has samples of the seconds before `end`."""
    shares = [sample.busy for sample in samples if 0 <= end - sample.when <= seconds]
    return {"gpu_busy": sum(shares) / len(shares)} if shares else {}


def answer_lengths(program: Path, output: Path) -> list[int]:
    """In the order of the records."""
    h5py.h5pl.append(bytes(program.parent / "plugin"))
    lengths: dict[int, int] = {}
    for path in output.glob("part-*.h5"):
        with h5py.File(path) as part:
            counts = np.diff(part["rows/target_start"]).tolist()
            lengths.update(zip(part["rows/record"][:].tolist(), counts, strict=True))
    return [lengths[record] for record in sorted(lengths)]


def on_own_output(program: Path, job: Job, options: list[str]) -> Job:
    """Runs the job, and returns the same one with that output for its input."""
    earlier = str(job.folder / "earlier")
    run(str(program), *job.arguments, "-o", earlier, *options)
    return job._replace(arguments=[*job.arguments[:-1], earlier])


def planned_gib(program: Path, job: Job, options: list[str], card_bytes: int) -> float:
    """What `llmbatch plan` says that the job takes of such a card."""
    card = ["--gpus=1", f"--gpu-memory={card_bytes / 2**30}"]
    command = [str(program), "plan", "--json", *job.arguments, *options, *card]
    plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return float(plan["weight_bytes"] + plan["working_bytes"] + plan["cache_bytes"]) / 2**30


def measure(
    program: Path, job: Job, options: list[str], lengths: list[int] | None = None
) -> dict[str, float]:
    """The rate counts generated tokens if there are any, and else given ones. The answers' lengths
    are added to `lengths`."""
    output = job.folder / "out"
    with gpu_activity() as samples:
        start = time.time()
        log, host_gib = run_watched(str(program), *job.arguments, "-o", str(output), *options)
        wall_seconds = time.time() - start
    print(log, end="", flush=True)
    run(str(program), "verify", str(output))
    stored = json.loads(run(str(program), "status", "--json", str(output)))
    work_ended = max(part.stat().st_mtime for part in output.glob("part-*.h5"))
    if lengths is not None:
        lengths += answer_lengths(program, output)
    shutil.rmtree(output)
    if job.targets not in (None, stored["targets"]):
        raise RuntimeError(f"the job stored {stored['targets']} targets, which is not the workload")
    start_seconds, work_seconds = start_and_work_seconds(log)
    tokens = stored["targets" if job.workload.generated else "tokens"]
    figures = {
        "rate": tokens / work_seconds,
        "wall_rate": tokens / wall_seconds,
        "start_seconds": start_seconds,
        "work_seconds": work_seconds,
        "wall_seconds": wall_seconds,
        "host_gib": host_gib,
    }
    if job.workload.mean_answer:
        figures["mean_answer"] = tokens / job.workload.rows
    figures |= busy_share(samples, work_ended, work_seconds)
    if samples:  # all that the driver counts, so the process's CUDA context too
        figures["gpu_gib"] = max(sample.used_gib for sample in samples)
    if slots := SLOTS_LINE.search(log):
        figures["slots_full"] = float(slots[1]) / 100
    return figures
