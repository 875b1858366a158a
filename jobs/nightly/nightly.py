"""Sends what is new in INBOX through a Slurm array, and publishes it in STORE/published.

Run it from cron, as often as you like; docs/distilling.md has the rules. It returns once the jobs
are queued, with 1 if something needs a look.
"""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

from freeze import freeze

HERE = Path(__file__).resolve().parent
ARRAY_SCRIPT = HERE / "../../slurm/array.sbatch"
PUBLISH_SCRIPT = HERE / "publish.sbatch"

complaints: list[object] = []


def complain(problem: object) -> None:
    complaints.append(problem)
    print(f"nightly: {problem}", file=sys.stderr)


def slurm(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def job_name(run: Path) -> str:
    return f"nightly-{run.name}-{hashlib.sha256(os.fsencode(run)).hexdigest()[:8]}"


def queued(run: Path) -> list[int]:
    ids = slurm("squeue", "--all", "--noheader", "--format=%F", f"--name={job_name(run)}")
    return [int(word) for word in ids.split()]


def is_published(run: Path) -> bool:
    """Judged from the run alone, so that what has been published may be moved or deleted."""
    names = {path.name for path in run.iterdir()}  # exists() may take an I/O error for "no"
    return "verified" in names and "out" not in names


def sbatch(run: Path, *words: str | Path) -> int:
    log = "--output=" + str(run).replace("%", "%%") + "/slurm-%j.log"
    said = slurm("sbatch", "--parsable", f"--job-name={job_name(run)}", log, *words)
    return int(said.split(";")[0])


def prepare(run: Path, job: list[str]) -> None:
    """Scans the input here, and not in every task while its GPUs wait."""
    if (run / "out/manifest.json").exists() or (run / "verified").exists():
        return
    prepared = subprocess.run(["llmbatch", "prepare", *job], stderr=subprocess.PIPE, text=True)
    if prepared.returncode != 0:
        complain(f"run {run.name} is not prepared: {prepared.stderr.strip()}")


def submit(run: Path, tasks: int, destination: Path) -> None:
    # The queue is read first, since a job publishes before it leaves the queue.
    if queued(run):
        print(f"run {run.name} is still queued or running")
        return
    if is_published(run):
        return
    if any(run.glob("slurm-*.log")):
        complain(f"run {run.name} failed and is resumed; see {run}/slurm-*.log")
    job = [f"--config={run}/job.json", f"--output={run}/out", f"@{run}/inputs.txt"]
    indices = f"--array=1-{tasks}"
    prepare(run, [indices, *job])
    array = sbatch(run, indices, ARRAY_SCRIPT, *job)
    # Of two processes that got here at once, the one with the later job withdraws it.
    if any(other < array for other in queued(run)) or is_published(run):
        slurm("scancel", str(array))
        return
    last = sbatch(
        run, f"--dependency=afterany:{array}", PUBLISH_SCRIPT, run, destination, sys.executable
    )
    print(f"run {run.name} is queued as jobs {array} and {last}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inbox", type=Path, help="a folder of input files")
    parser.add_argument("store", type=Path, help="a folder that all nodes share")
    parser.add_argument("--config", type=Path, required=True, help="llmbatch's job file")
    parser.add_argument("--tasks", type=int, default=8, help="in the array (default: 8)")
    options = parser.parse_args()
    inbox, store = options.inbox.resolve(), options.store.resolve()
    if store.is_relative_to(inbox):
        parser.error("the store must lie outside the inbox")
    try:
        for folder in ("runs", "published"):
            (store / folder).mkdir(parents=True, exist_ok=True)
        freeze(inbox, store / "runs", options.config, complain)
        for run in sorted(store.glob("runs/[0-9]*")):
            if not is_published(run):
                submit(run, options.tasks, store / f"published/{run.name}.logprobs")
    except (OSError, subprocess.CalledProcessError) as error:
        complain(error)
    sys.exit(1 if complaints else 0)


if __name__ == "__main__":
    main()
