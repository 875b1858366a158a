"""A replica whose NCCL peer dies, stops or cannot be reached ends, and says why."""

import json
import os
import signal
import socket
from contextlib import suppress

import pytest

from gpu_jobs import DEVICE, DRY_RUN, LOOPBACK
from support.checkpoints import random_tokens
from support.harness import (
    BUILD,
    MPIRUN,
    PROGRAM,
    TEACHER,
    command,
    llmbatch,
    run,
    started,
    write_jsonl,
)
from support.small_jobs import errors, only_error, rank_processes, wait_for_parts, wait_until

on_gpu_only = pytest.mark.skipif(DRY_RUN, reason="only NCCL and a GPU can fail in this way")


def long_job(*options):
    records = [{"prompt_token_ids": random_tokens(8, n), "max_tokens": 2} for n in range(20000)]
    job = ["--model", TEACHER, f"--device={DEVICE}", "--tp=2", "--max-model-len=64", "-o", "out"]
    return [*job, "--max-num-seqs=2", "--part-rows=2", *options, write_jsonl("in.jsonl", records)]


@pytest.mark.parametrize("name", ["KILL", "STOP"])
def test_a_lost_peer_ends_the_job(name):
    words = command(*long_job("--allow-shared-gpu", "--timeout=10"), ranks=2)
    # Left to itself, mpirun would end the other rank. srun does not, and neither does this.
    words.insert(1, "--enable-recovery")
    with started(words, env=LOOPBACK) as launcher:
        wait_for_parts("out")
        ranks = rank_processes(launcher)
        os.kill(ranks[1], signal.Signals[f"SIG{name}"])
        said = next(line for line in launcher.stderr if errors(line))
        wait_until(lambda: 0 not in rank_processes(launcher), "rank 0 to end", seconds=30)
        with suppress(ProcessLookupError):
            os.kill(ranks[1], signal.SIGKILL)
    print(f"\nafter SIG{name}: {said}", end="")
    assert f"rank 1 on {socket.gethostname()} has not answered" in said


def test_a_signal_stops_a_replica_that_runs_graphs():
    with started(command(*long_job("--allow-shared-gpu"), ranks=2), env=LOOPBACK) as launcher:
        wait_for_parts("out")
        launcher.send_signal(signal.SIGUSR1)
        stderr = launcher.communicate(timeout=30)[1]
    assert (launcher.returncode, errors(stderr)) == (75, [])


@on_gpu_only
def test_a_failure_to_connect_gives_nccls_error_and_the_interfaces():
    job = [PROGRAM, *long_job("--allow-shared-gpu", "--timeout=15")]
    misled = ["env", "NCCL_SOCKET_IFNAME=nosuch0", *job]
    words = [*MPIRUN, "-n", 1, *job, ":", "-n", 1, *misled]
    message = only_error(run(words, env=LOOPBACK, status=2).stderr)
    print(f"\n{message}")
    assert all(
        part in message
        for part in ("rank 1", "GPU 0", "NCCL", "lo 127.0.0.1", "NCCL_SOCKET_IFNAME")
    )


@on_gpu_only
def test_a_silent_peer_misses_the_deadline():
    job = [PROGRAM, *long_job("--allow-shared-gpu", "--timeout=10")]
    silent = ["env", f"LD_PRELOAD={BUILD}/tests/support/shims/silent_nccl.so", *job]
    words = [*MPIRUN, "-n", 1, *job, ":", "-n", 1, *silent]
    assert "NCCL: no answer within 8 s" in only_error(run(words, env=LOOPBACK, status=2).stderr)


@on_gpu_only
def test_two_ranks_on_one_gpu_are_refused():
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    assert "would share GPU 0" in llmbatch(*long_job(), ranks=2, env=env, status=2).stderr


def test_doctor_measures_the_all_reduce():
    env = LOOPBACK | {"NCCL_COMM_BLOCKING": 0}  # as a site may set it for PyTorch
    doctor = ["doctor", "--json", f"--device={DEVICE}", "--allow-shared-gpu"]
    report = json.loads(llmbatch(*doctor, ranks=2, env=env).stdout)
    assert report["ok"]
    assert all(worker["all_reduce_gb_per_s"] > 0 for worker in report["workers"])


def test_doctor_tries_a_model_in_each_layout():
    small = ["--max-model-len=24", "--max-num-batched-tokens=128", "--max-num-seqs=8"]
    doctor = ["doctor", "--model", TEACHER, f"--device={DEVICE}", "--allow-shared-gpu", *small]
    report = llmbatch(*doctor, ranks=2, env=LOOPBACK).stdout
    print(f"\n{report}")
    assert all(words in report for words in ("the reference", "the same bits", "% off", "No fault"))
