"""Times a whole llmbatch job, from the start of its process to its verified file."""

import json
import re
import subprocess
import tempfile
import time
from pathlib import Path
from random import Random

from workloads import TOP_COUNT, Workload

TIME_LINE = re.compile(r"time: ([\d.]+) s to start, ([\d.]+) s of work")


def write_job(folder: Path, workload: Workload) -> list[str]:
    """Writes the model's config and the input, and returns the options that run them."""
    (folder / "config.json").write_text(json.dumps(workload.shape.config()))
    random, field = Random(0), "prompt_token_ids" if workload.generated else "input_ids"
    with (folder / "rows.jsonl").open("w") as file:
        for _ in range(workload.rows):
            tokens = random.choices(range(workload.shape.vocab), k=workload.given)
            print(json.dumps({field: tokens}), file=file)
    options = [f"--model={folder}", "--load-format=dummy", f"--logprobs={TOP_COUNT}"]
    if workload.generated:
        options += [f"--max-tokens={workload.generated}", f"--max-num-seqs={workload.rows}"]
    return [*options, str(folder / "rows.jsonl")]


def run(*command: str) -> str:
    """Returns what the command printed."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} gave {done.returncode}:\n{done.stdout}")
    return done.stdout


def measure(program: Path, workload: Workload, options: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-") as name:
        output = f"{name}/out"
        job = [str(program), *write_job(Path(name), workload), "-o", output, *options]
        start = time.perf_counter()
        log = run(*job)
        wall_seconds = time.perf_counter() - start
        print(log, end="", flush=True)
        run(str(program), "verify", output)
        targets = json.loads(run(str(program), "status", "--json", output))["targets"]
    if targets != workload.rows * (workload.generated or workload.given - 1):
        raise RuntimeError(f"the job stored {targets} targets, which is not the workload")
    if not (times := TIME_LINE.search(log)):
        raise RuntimeError("the job's summary gives no time")
    start_seconds, work_seconds = map(float, times.groups())
    return {
        "rate": workload.tokens / work_seconds,
        "wall_rate": workload.tokens / wall_seconds,
        "start_seconds": start_seconds,
        "work_seconds": work_seconds,
        "wall_seconds": wall_seconds,
    }
