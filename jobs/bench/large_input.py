"""Prints what a large input costs before and beside the model.

That is the scan and `plan` on one thread and on all, `plan --sample`, and the host memory of a job
whose records carry large unused fields.
"""

import argparse
import gzip
import json
import os
import tempfile
import time
from pathlib import Path
from random import Random

from common import job_files, whole_job
from common.workloads import TINY, Workload

MODEL = f"--model={job_files.TOKENIZER.parent}"
TEXTS = Workload(rows=2000, given=1000, generated=0, shape=TINY)
SAMPLE_SHARE = 0.02


def seconds(*command: str) -> float:
    start = time.monotonic()
    whole_job.run(*command)
    return time.monotonic() - start


def write_archives(folder: Path, count: int, repeats: int) -> list[str]:
    text = "".join(json.dumps(row) + "\n" for row in job_files.text_records(TEXTS, Random(0)))
    member = gzip.compress(text.encode())
    paths = [folder / f"{repeats}-{number}.jsonl.gz" for number in range(count)]
    for path in paths:
        path.write_bytes(member * repeats)
    return [str(path) for path in paths]


def time_reading(program: str, folder: Path, threads: int) -> None:
    large, small = write_archives(folder, 2 * threads, 40), write_archives(folder, 2 * threads, 4)
    for command, files in (("prepare", large), ("plan", small)):
        job = [program, command, MODEL, "--truncate", *files]
        alone, together = (
            seconds(*job, f"--threads={count}", f"--output={folder}/out{count}")
            for count in (1, threads)
        )
        print(
            f"{command}: {alone:.2f} s, {alone / together:.2f} times as fast on {threads} threads"
        )
    sampled = seconds(*job, f"--sample={round(SAMPLE_SHARE * len(small) * 4 * TEXTS.rows)}")
    print(f"plan: {together / sampled:.1f} times as fast again from {SAMPLE_SHARE:.0%} of it")


def measure_extra_fields(program: str, folder: Path) -> None:
    peaks, sizes = [], []
    for values in (0, 500_000):
        record = {"prompt_token_ids": [1], "max_tokens": 16, "unused": [0] * values}
        path = folder / f"extra{values}.jsonl"
        sizes.append(path.write_text((json.dumps(record, separators=(",", ":")) + "\n") * 64))
        job = [program, MODEL, "--device=cpu", "--ignore-eos", str(path), f"--output={path}.out"]
        peaks.append(whole_job.run_watched(*job)[1] * 2**30)
    ratio = (peaks[1] - peaks[0]) / (sizes[1] - sizes[0])
    print(f"a batch's unused fields take {ratio:.1f} times their {sizes[1] / 2**20:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/llmbatch")
    program = parser.parse_args().program
    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-") as name:
        measure_extra_fields(program, Path(name))
        time_reading(program, Path(name), max(len(os.sched_getaffinity(0)), 2))


if __name__ == "__main__":
    main()
