"""Signals, and ranks or workers that die or hang: the job ends, says why, and resumes."""

import os
import signal
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.harness import assert_same_output, command, llmbatch, part_paths, run, started, tool
from support.small_jobs import (
    gpus,
    on_mock_gpus,
    only_error,
    rank_processes,
    stray_files,
    wait_for_parts,
)

HOST = socket.gethostname()


@contextmanager
def slow_job(small_job, *arguments, ranks=None):
    """A running job that has published a part, and has many seconds to go."""
    job = [*small_job.arguments, "-o", "out", "--max-num-seqs", 1, *arguments]
    with started(on_mock_gpus(*job, ranks=ranks), env=gpus(ranks or 1, "slow")) as process:
        wait_for_parts("out")
        yield process


def assert_resumes(small_job):
    assert len(part_paths("out")) < small_job.part_count
    llmbatch(*small_job.arguments, "-o", "out", "--device", "cpu", "--tp", 1)
    assert_same_output("out", small_job.expected)
    assert not stray_files("out")


@pytest.mark.threads
@pytest.mark.parametrize("name", ["TERM", "INT", "USR1"])
def test_a_repeated_signal_stops_the_job(small_job, name):
    with slow_job(small_job) as process:
        for _ in range(3):
            process.send_signal(signal.Signals[f"SIG{name}"])
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 75
    assert stderr.count(f"stopped by SIG{name}") == 1
    assert not stray_files("out")
    assert_resumes(small_job)


def test_a_signal_to_one_rank_stops_them_all(small_job):
    with slow_job(small_job, ranks=3) as process:
        os.kill(rank_processes(process)[2], signal.SIGUSR1)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 75
    assert stderr.count("stopped by SIGUSR1") == 1
    assert_resumes(small_job)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_stopped_rank_is_named(small_job, rank):
    with slow_job(small_job, "--timeout", 3, ranks=3) as process:
        os.kill(rank_processes(process)[rank], signal.SIGSTOP)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert f"rank {rank} on {HOST} has not answered" in only_error(stderr)


def test_a_failure_that_follows_a_ranks_silence_names_that_rank(small_job):
    with slow_job(small_job, ranks=2) as process:
        os.kill(rank_processes(process)[1], signal.SIGSTOP)
        Path("out").rename("moved")
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert f"rank 1 on {HOST} has not answered since" in only_error(stderr)


def test_a_job_whose_folder_is_overwritten_ends_and_spoils_nothing(small_job):
    with slow_job(small_job) as process:
        llmbatch(*small_job.arguments, "-o", "out", "--device=cpu", "--seed=1", "--overwrite")
        process.communicate(timeout=60)
    assert process.returncode == 1
    llmbatch("verify", "out", "--max-reject-fraction", 0.5)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_killed_rank_ends_the_job(small_job, stages):
    with slow_job(small_job, "--tp=1", f"--pp={stages}", ranks=2) as process:
        os.kill(rank_processes(process)[1], signal.SIGKILL)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert "rank 1" in stderr
    assert_resumes(small_job)


@pytest.mark.threads
@pytest.mark.parametrize(
    ("fault", "cause"), [("hang", "has stalled for"), ("broken", "uncorrectable ECC error")]
)
@pytest.mark.parametrize("size", ["--tp=4", "--pp=4"])
def test_the_worker_at_fault_is_named_and_not_its_waiting_peers(small_job, fault, cause, size):
    job = [*small_job.arguments, "-o", "out", size, "--timeout", 4]
    stderr = run(on_mock_gpus(*job, ranks=2), env=gpus(4, f"{fault}@2"), status=1).stderr
    assert f"rank 1 on {HOST}, GPU 2 " in only_error(stderr)
    assert cause in only_error(stderr)
    assert not stray_files("out")


def supervision_counts(slow_rank):
    """The messages that each of two ranks sent, and those that each received."""
    lines = run(command(slow_rank, program=tool("slow_rank"), ranks=2)).stdout.splitlines()
    _, sent, received = zip(*sorted(tuple(map(int, line.split())) for line in lines), strict=True)
    return sent, received


def test_reports_that_cross_the_verdict_are_received_before_mpi_ends():
    sent, received = supervision_counts(slow_rank=0)
    assert sent == received[::-1]


def test_signs_of_life_do_not_pile_up_for_a_rank_that_lags():
    sent, _ = supervision_counts(slow_rank=1)
    assert sent[0] <= sent[1]
