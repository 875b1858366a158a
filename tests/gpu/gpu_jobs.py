"""Runs the GPU tests' jobs, several at once, since most of a small job's time is its start.

With TEST_DRY_RUN=1 they run on the CPU at tiny sizes, which tries the tests rather than the GPU.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod
from pathlib import Path

from support.harness import PROGRAM, command, llmbatch, read_rows, run, write_jsonl

DRY_RUN = os.environ.get("TEST_DRY_RUN") == "1"
DEVICE = "cpu" if DRY_RUN else "cuda"
# NCCL joins the ranks that share a GPU by sockets.
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
# A job takes no more cache than its rows can fill, so short rows let several share 80 GB.
AT_ONCE, MAX_LENGTH = 2 if DRY_RUN else 5, 512


def run_job(
    model, records, *options, ranks=None, wrapper=(), output="out", program=PROGRAM, tell=None
):
    """The rows of a job, once its output has passed `llmbatch verify`. Unless `ranks` says
    otherwise, each shard of each stage is a rank. The output is kept if its path is absolute.
    `tell` is called with the job's log."""
    sizes = [int(word[5:]) for word in options if word.startswith(("--tp=", "--pp="))]
    ranks = ranks or (prod(sizes) if prod(sizes) > 1 else None)
    common = [f"--device={DEVICE}", f"--max-model-len={MAX_LENGTH}", "--threads=2"]
    if ranks:
        common.append("--allow-shared-gpu")
    with tempfile.TemporaryDirectory() as folder:
        job = ["--model", model, *common, "--store=float32", "--timeout=45", "-o", output, *options]
        inputs = write_jsonl(Path(folder, "in.jsonl"), records)
        words = command(*job, inputs, ranks=ranks, wrapper=wrapper, program=program)
        log = run(words, env=LOOPBACK, cwd=folder, timeout=90).stderr
        if tell:
            tell(log)
        llmbatch("verify", output, cwd=folder)
        return read_rows(Path(folder, output))


def run_jobs(jobs, logs=None, **keywords):
    """Takes each job's arguments to run_job() by name. Returns finished futures by name, so that
    a job's failure is that of the test which asks for its result. `logs` gets each log."""
    logs = {} if logs is None else logs
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return {
            name: pool.submit(run_job, *job, tell=partial(logs.__setitem__, name), **keywords)
            for name, job in jobs.items()
        }


def chosen(request, parameter):
    """The values that a parameter has in the module's tests which are to run, so that a fixture
    starts no job for the others."""
    tests = [test for test in request.session.items if test.module is request.module]
    given = [test.callspec.params for test in tests if hasattr(test, "callspec")]
    return list(dict.fromkeys(values[parameter] for values in given if parameter in values))
