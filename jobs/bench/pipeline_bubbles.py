"""How busy pipeline stages are kept, on stand-in GPUs that take a fixed time a step. Needs no GPU.

Whole jobs run through the real scheduler, threads, MPI and files, with a rank for each stage (`make
test-programs` builds the stand-ins). A stage counts as busy only for the fewest steps that the work
could take, over the job's whole time of work, so filling and draining count against it.
"""

import argparse
import math
import os
from dataclasses import replace
from pathlib import Path

from common import job_files, whole_job
from common.workloads import Shape, Workload

# The CPU does its arithmetic in a small part of a step's time.
MODEL = Shape(16, 16, layers=16, heads=1, kv_heads=1, head_size=16, vocab=64)
STEP_TOKENS, ROWS_A_STEP = 64, 8
SCORING = Workload(200, STEP_TOKENS + 1, shape=MODEL)
GENERATING = Workload(ROWS_A_STEP, 8, 50, MODEL)


def fewest_steps(workload: Workload, stages: int) -> int:
    if not workload.generated:
        return math.ceil(workload.rows * (workload.given - 1) / STEP_TOKENS)
    prefill = math.ceil(workload.rows * workload.given / STEP_TOKENS)
    return prefill + stages * (workload.generated - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", type=Path, default=Path("build/tests/support/tools/mock_gpus"))
    add("--stages", type=int, default=8, help="default: %(default)s")
    add("--step-seconds", type=float, default=0.02, help="of a stage; default: %(default)s")
    arguments = parser.parse_args()
    stages = arguments.stages
    os.environ["MOCK_STEP_SECONDS"] = str(arguments.step_seconds)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(stages)))
    launch = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(stages)]
    generating = replace(GENERATING, rows=stages * ROWS_A_STEP)
    for name, workload in {"scoring": SCORING, "generating": generating}.items():
        with job_files.written(workload) as job:
            options = [f"--pp={stages}", f"--max-num-batched-tokens={STEP_TOKENS}"]
            options.append(f"--output={job.folder / 'out'}")
            log = whole_job.run(*launch, str(arguments.program), *job.arguments, *options)
        _, seconds = whole_job.start_and_work_seconds(log)
        steps = fewest_steps(workload, stages)
        busy = steps * arguments.step_seconds / seconds
        print(f"{name}: {stages} stages are {busy:.1%} busy, with {steps} steps in {seconds} s")


if __name__ == "__main__":
    main()
