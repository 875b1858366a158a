"""A CPU job's start with its weights in the page cache, on the disk, and behind a slow mount.

The mount needs what slow_mount.py does, and the right to use FUSE.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common import job_files, whole_job
from common.checkpoint import WEIGHTS_FILE
from common.workloads import Shape, Workload

WORKLOAD = Workload(1, 2, shape=Shape(2048, 8192, 4, 16, 8, 128, vocab=8192), stored=True)


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def mounted(folder: Path, seconds: float, reads: list[int]) -> Iterator[Path]:
    """On the way out, `reads` gets the size of each that reached the mount."""
    with tempfile.TemporaryDirectory() as point, tempfile.TemporaryFile("a+") as log:
        script = Path(__file__).with_name("slow_mount.py")
        server = subprocess.Popen([sys.executable, script, folder, point, str(seconds)], stdout=log)
        try:
            while not Path(point).is_mount():
                if server.poll() is not None:
                    raise SystemExit("the slow mount could not be made")
                time.sleep(0.1)
            yield Path(point)
        finally:
            server.terminate()
            server.wait()
        log.seek(0)
        reads += map(int, log)


def start_seconds(words: list[str], model: Path) -> float:
    with tempfile.TemporaryDirectory() as output:
        log = whole_job.run(*words, f"--model={model}", f"--output={output}/out")
    return whole_job.start_and_work_seconds(log)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("programs", nargs="*", default=["build/llmbatch"], help="builds to compare")
    add("--delay", type=float, default=0.005, help="seconds a read; default: %(default)s")
    add("--shards", type=int, default=4, help="each a rank; default: %(default)s")
    arguments = parser.parse_args()
    launch = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(arguments.shards)]
    with job_files.written(WORKLOAD) as job:
        weights = job.folder / WEIGHTS_FILE
        size = weights.stat().st_size
        print(f"seconds to start, with {size / 1e6:.0f} MB of weights")
        for program in arguments.programs:
            words = [*launch, program, *job.arguments, "--device=cpu", f"--tp={arguments.shards}"]
            evict(weights)
            cold = start_seconds(words, job.folder)
            warm = start_seconds(words, job.folder)
            reads: list[int] = []
            with mounted(job.folder, arguments.delay, reads) as point:
                slow = start_seconds(words, point)
            print(
                f"{program}: cached {warm}, from the disk {cold}, through the mount {slow}, "
                f"in {len(reads):,} reads of {sum(reads) / size:.2f} times the weights"
            )


if __name__ == "__main__":
    main()
