"""Layouts, and the start-up failures that other engines hang on, with stand-ins for GPUs."""

import json
import re
import shutil
import socket

import pytest

from support.checkpoints import write_checkpoint
from support.harness import assert_same_output, llmbatch, part_paths, run
from support.small_jobs import (
    assert_no_fork,
    gpus,
    mock_events,
    on_mock_gpus,
    only_error,
    trace_processes,
    traced_calls,
)

HOST = socket.gethostname()


def refusal(small_job, *arguments, env, ranks=None):
    """The one message of a job that must be refused before any weight is loaded."""
    words = on_mock_gpus(*small_job.arguments, "-o", "out", *arguments, ranks=ranks)
    stderr = run(words, env=env, status=2).stderr
    assert not mock_events(stderr, "loading")
    assert not part_paths("out")
    return only_error(stderr)


@pytest.mark.parametrize("ranks", [None, 2])
def test_nothing_forks(small_job, tmp_path, ranks):
    log = tmp_path / "trace"
    llmbatch(
        *small_job.arguments, "--device=cpu", "-o", "out", ranks=ranks, wrapper=trace_processes(log)
    )
    assert_no_fork(log, ranks or 1)


def test_a_lone_job_removes_no_folder_that_another_could_be_starting_in(small_job, tmp_path):
    log = tmp_path / "trace"
    wrapper = ["strace", "-f", "-qq", "-e", "trace=mkdir,mkdirat,rmdir,unlinkat", "-o", log]
    unused = {"TMPDIR": str(tmp_path)}  # Open MPI spares a folder in which others left something
    llmbatch(*small_job.arguments, "--device=cpu", "-o", "out", wrapper=wrapper, env=unused)
    assert any('"out"' in line for line in traced_calls(log, "mkdir", "mkdirat"))
    # All lone jobs share Open MPI's folder for job family 0.
    assert not [line for line in traced_calls(log, "rmdir", "unlinkat") if 'jf.0"' in line]


@pytest.mark.threads
@pytest.mark.parametrize(("ranks", "layout"), [(None, "0,1,2,3 "), (2, "0,1; rank 1 has GPU 2,3 ")])
def test_each_gpu_is_opened_once(small_job, ranks, layout):
    stderr = run(on_mock_gpus(*small_job.arguments, "-o", "out", ranks=ranks), env=gpus(4)).stderr
    assert mock_events(stderr, "opened") == [(HOST, gpu) for gpu in range(4)]
    assert stderr.count("4 replicas of 1 shard") == 1
    assert f"rank 0 has GPU {layout}" in stderr
    assert_same_output("out", small_job.expected)


@pytest.mark.threads
def test_threads_and_ranks_form_the_same_replicas(small_job):
    job = [*small_job.arguments, "--device", "cpu", "--tp", 2]
    llmbatch(*job, "-o", "ranks", ranks=2)
    llmbatch(*job, "-o", "threads", "--workers-per-device", 4, "--threads", 2)
    # The middle replica has a worker in each rank.
    llmbatch(*job, "-o", "both", "--workers-per-device", 3, ranks=2)
    assert_same_output("threads", "ranks")
    assert_same_output("both", "ranks")


def test_a_slow_replica_holds_nobody_up(small_job):
    job = [*small_job.settings, small_job.input, "--part-rows", 1, "--max-num-seqs", 1, "-o", "out"]
    words = on_mock_gpus(*job, "--max-num-batched-tokens", 8)
    stderr = run(words, env=gpus(2, "slow@0")).stderr
    assert stderr.count("step on 1") > 2 * stderr.count("step on 0") > 0


def test_a_busy_gpu_is_named(small_job):
    message = refusal(small_job, "--tp", 4, env=gpus(4, "busy@3"), ranks=2)
    assert f"rank 1 on {HOST}, GPU 3 (Mock GPU, GPU-" in message
    assert "exclusive" in message


def test_a_full_gpu_is_named(small_job):
    message = refusal(small_job, env=gpus(2, "full@1"))
    assert f"rank 0 on {HOST}, GPU 1" in message
    assert "1.0 MiB of the device's 8.0 GiB are free" in message


def test_a_peer_that_cannot_be_reached_ends_the_job_with_the_interfaces(small_job):
    message = refusal(small_job, "--tp", 2, "--timeout", 3, env=gpus(2, "unreachable@1"), ranks=2)
    assert f"rank 1 on {HOST}, GPU 1" in message
    for part in ("NCCL timed out", "lo 127.0.0.1", "NCCL_SOCKET_IFNAME"):
        assert part in message


def test_two_ranks_on_one_gpu_need_the_option(small_job):
    message = refusal(small_job, env=gpus(1), ranks=2)
    assert f"ranks 0 and 1 on {HOST} would share GPU 0" in message
    assert "--ntasks-per-node=1" in message
    words = on_mock_gpus(*small_job.arguments, "-o", "out", "--allow-shared-gpu", ranks=2)
    run(words, env=gpus(1))
    assert_same_output("out", small_job.expected)


@pytest.mark.parametrize("count", [1, 2], ids=["of one replica", "of two replicas"])
def test_two_shards_of_one_rank_cannot_share_a_gpu(small_job, count):
    assert "NCCL" in refusal(small_job, "--tp", 2, "--workers-per-device", 2, env=gpus(count))


def test_an_old_driver_is_named_with_both_versions(small_job):
    message = refusal(small_job, env=gpus(2, "old-driver"), ranks=2)
    assert all(part in message for part in (HOST, "12.4", "13.0"))


def test_a_job_says_when_it_runs_without_graphs(small_job):
    words = on_mock_gpus(*small_job.arguments, "-o", "out", "--tp", 2, ranks=2)
    assert run(words, env=gpus(2, "no-graphs")).stderr.count("without CUDA graphs") == 1


@pytest.mark.parametrize(
    ("count", "ranks", "shards", "with_graphs"),
    [(2, None, 1, 2), (2, 2, 2, 2), (2, None, 2, 0), (3, 2, 3, 0)],
)
def test_no_shard_uses_graphs_if_a_rank_has_several_gpus(
    small_job, count, ranks, shards, with_graphs
):
    words = on_mock_gpus(*small_job.arguments, "-o", "out", "--tp", shards, ranks=ranks)
    stderr = run(words, env=gpus(count)).stderr
    assert len(mock_events(stderr, "graphs")) == with_graphs
    assert stderr.count("without CUDA graphs") == (not with_graphs)


def test_the_replicas_of_one_rank_connect_in_turn(small_job):
    words = on_mock_gpus(*small_job.arguments, "-o", "out", "--tp", 2)
    stderr = run(words, env=gpus(6, "late@0")).stderr
    order = [int(gpu) // 2 for gpu in re.findall(r"mock: connect\w+ \S+ (\d+)", stderr)]
    assert order == [0] * 4 + [1] * 4 + [2] * 4


def test_replicas_that_span_ranks_get_their_turns(small_job):
    words = on_mock_gpus(*small_job.arguments, "-o", "out", "--tp", 2, ranks=2)
    assert len(mock_events(run(words, env=gpus(6, "late@0")).stderr, "connected")) == 6


def test_allocated_gpus_never_turn_into_a_cpu_job(small_job):
    assert "--device cpu" in refusal(small_job, env=gpus(0) | {"SLURM_GPUS_ON_NODE": 8})
    assert "--device cuda" in refusal(small_job, "--device", "cuda", env=gpus(0))
    stderr = run(on_mock_gpus(*small_job.arguments, "-o", "out"), env=gpus(0)).stderr
    assert "runs on the CPU" in stderr


@pytest.mark.parametrize(("size", "cause"), [(3, "does not divide"), (16, "8 attention heads")])
def test_an_impossible_tensor_parallel_size_is_refused(small_job, size, cause):
    assert cause in refusal(small_job, "--tp", size, env=gpus(4))


def two_unlike_ranks(first, second, status=2):
    """The error of a launch whose two ranks get different arguments."""
    words = [*on_mock_gpus(*first, "--timeout=3", ranks=1), ":", "-n", 1]
    words += on_mock_gpus(*second, "--timeout=3")
    return only_error(run(words, env=gpus(2), status=status).stderr)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        (["--model", "other"], "another job than rank 0: the model's weights differ"),
        (["--workers-per-device", 2], "'workers-per-device' is 2 here, but 1 on rank 0"),
        (["--max-num-seqs", "many"], "--max-num-seqs must be"),
        (["-o", "elsewhere"], "a folder that all nodes share"),
        (["-o", "foreign"], "foreign is not this job's folder"),
    ],
)
def test_ranks_that_were_given_different_jobs_are_refused(small_job, difference, message):
    write_checkpoint("other", "qwen3", seed=1)
    shutil.copytree(small_job.expected, "foreign")
    job = [*small_job.arguments, "--seed=1", "-o", "out"]
    assert re.search(f"rank 1 on .*{message}", two_unlike_ranks(job, job + difference))


def test_doctor_finds_a_folder_that_is_not_shared(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    assert "all nodes share" in two_unlike_ranks(["doctor", "-o", "a"], ["doctor", "-o", "b"], 1)
    assert not list(tmp_path.glob("[ab]/*"))


def test_doctor_measures_the_links():
    report = json.loads(run(on_mock_gpus("doctor", "--json", ranks=2), env=gpus(4)).stdout)
    assert (report["ok"], report["tensor_parallel_size"]) == (True, 4)
    assert [(w["rank"], w["device"]) for w in report["workers"]] == [(0, 0), (0, 1), (1, 2), (1, 3)]
    assert all(worker["all_reduce_gb_per_s"] > 0 for worker in report["workers"])
    assert "No fault" in llmbatch("doctor", "--device", "cpu").stdout


def test_doctor_reports_a_fault(tmp_path):
    result = run(on_mock_gpus("doctor", "--json", ranks=2), env=gpus(2, "busy@1"), status=1)
    report = json.loads(result.stdout)
    assert not report["ok"]
    assert report["fault"] in only_error(result.stderr)
    (tmp_path / "file").touch()
    assert "file" in llmbatch("doctor", "--device", "cpu", "-o", "file/out", status=1).stderr
