"""Kills jobs at random moments, and resumes each on other ranks and stages until it is done."""

import os
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random
from subprocess import TimeoutExpired

import pytest

from support.harness import TIME_LIMIT, assert_same_output, command, llmbatch, part_paths, started
from support.small_jobs import SmallJob, rank_processes, stray_files

KILLS = 100


def disturb(launcher, random):
    """Returns what it did, or None if no rank was running."""
    # Most kills should land in the work and not in MPI's start, which takes longer.
    if random.random() < 0.8:
        next((line for line in launcher.stderr if "memory of each worker" in line), None)
        time.sleep(random.uniform(0, 0.25))
    else:
        time.sleep(random.uniform(0.05, 0.5))
    way = random.choice(["KILL to every rank", "KILL to one rank", "TERM to mpirun"])
    if way == "TERM to mpirun":
        launcher.terminate()
        return way
    with suppress(ProcessLookupError, ValueError):  # no rank is running
        ranks = list(rank_processes(launcher).values())
        for pid in ranks if way == "KILL to every rank" else random.sample(ranks, 1):
            os.kill(pid, signal.SIGKILL)
        return way if ranks else None
    return None


def outlives_its_ranks(launcher):
    """Waits for the end. mpirun can deadlock if a rank dies while connecting to it."""
    try:
        launcher.communicate(timeout=45)
        return False
    except TimeoutExpired:
        assert not rank_processes(launcher)
        launcher.kill()
        return True


@pytest.mark.parametrize("shards", [1, 2])
def test_any_kill_ends_in_the_rows_of_one_clean_run(tmp_path, shards):
    job = SmallJob(tmp_path, records=6000, part_rows=15)
    arguments = [*job.arguments, "--device=cpu", "--tp", shards, "--threads=1", "--timeout=30"]
    llmbatch(*arguments, "-o", "clean", ranks=shards)
    random, kills, seen = Random(shards), Counter(), Counter()

    def check_finished_job():
        llmbatch("verify", "out", "--max-reject-fraction", 0.5)
        assert_same_output("out", "clean")
        assert not stray_files("out")
        shutil.rmtree("out")
        seen["finished jobs"] += 1

    while kills.total() < KILLS:
        batch = ["--max-num-seqs", random.choice([1, 7, 64]), *random.choice([[], ["--refill"]])]
        workers = ["--workers-per-device", random.choice([1, 1, 2])]
        ranks = random.choice(range(shards, 5, shards))
        stages = random.choice([n for n in range(1, 5) if ranks * workers[1] % (n * shards) == 0])
        words = command(*arguments, *batch, *workers, "--pp", stages, "-o", "out", ranks=ranks)
        with started(words, env={"OMPI_MCA_odls_base_sigkill_timeout": 0}) as launcher:
            way = disturb(launcher, random)
            if way:
                seen["hangs of mpirun itself"] += outlives_its_ranks(launcher)
            else:  # it may have the whole job to do
                launcher.communicate(timeout=TIME_LIMIT)
        if launcher.returncode == 0 and Path("out/_SUCCESS").exists():
            check_finished_job()
        elif way and Path("out").exists():
            kills[way] += 1
            seen["kills between a first and a last part"] += (
                0 < len(part_paths("out")) < job.part_count
            )
            seen["kills with a half-written file in the folder"] += bool(stray_files("out"))
    llmbatch(*arguments, "-o", "out", ranks=shards)
    check_finished_job()
    print(f"\n{shards} shards: {dict(kills)}; {dict(seen)}")
