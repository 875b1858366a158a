"""Prints a job's peak host memory at 100,000 and at 1,000,000 records, and their ratio.

The model is tiny and runs on the CPU, so that what grows with the input would stand out.
Options after -- go to llmbatch.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from whole_job import write_job
from workloads import TINY, Workload


def peak_mebibytes(program: Path, workload: Workload, options: list[str]) -> float:
    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-") as name:
        job = [str(program), *write_job(Path(name), workload), "-o", f"{name}/out"]
        process = subprocess.Popen([*job, "--device=cpu", "--max-num-seqs=64", *options])
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"the job gave {process.returncode}")
    return usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/llmbatch"))
    parser.add_argument("options", nargs="*", help="for llmbatch")
    arguments = parser.parse_args()
    small, large = (
        peak_mebibytes(arguments.program, Workload(rows, 4, 2, TINY), arguments.options)
        for rows in (100_000, 1_000_000)
    )
    print(
        f"100,000 records: {small:.1f} MiB; 1,000,000: {large:.1f} MiB; ratio {large / small:.2f}"
    )


if __name__ == "__main__":
    main()
