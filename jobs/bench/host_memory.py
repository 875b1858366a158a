"""Prints a job's peak host memory at 100,000 and at 1,000,000 records, and their ratio.

The model is tiny and runs on the CPU, so that what grows with the input would stand out.
Options after -- go to llmbatch.
"""

import argparse
from pathlib import Path

from common import job_files, whole_job
from common.workloads import TINY, Workload


def peak_mebibytes(program: Path, rows: int, options: list[str]) -> float:
    with job_files.written(Workload(rows, 4, 2, TINY)) as job:
        options = ["--device=cpu", "--max-num-seqs=64", *options]
        return 1024 * whole_job.measure(program, job, options)["host_gib"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/llmbatch"))
    parser.add_argument("options", nargs="*", help="for llmbatch")
    arguments = parser.parse_args()
    small, large = (
        peak_mebibytes(arguments.program, rows, arguments.options) for rows in (100_000, 1_000_000)
    )
    print(
        f"100,000 records: {small:.1f} MiB; 1,000,000: {large:.1f} MiB; ratio {large / small:.2f}"
    )


if __name__ == "__main__":
    main()
