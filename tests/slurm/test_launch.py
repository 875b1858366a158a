"""srun's launch forms, on a real Slurm."""

import os
import re
import signal
from pathlib import Path

import pytest

from support.checkpoints import write_checkpoint
from support.harness import assert_same_output, tool
from support.small_jobs import (
    assert_no_fork,
    mock_events,
    only_error,
    trace_processes,
    wait_for_parts,
)

ALL_GPUS = [(host, gpu) for host in ("n1", "n2") for gpu in range(8)]


def on_gpus(cluster, small_job, launch, *arguments, **options):
    job = [tool("mock_gpus"), *small_job.arguments, "-o", "out", *arguments]
    return cluster.run("srun", *launch.split(), *job, **options).stderr


def test_the_headline_command_runs_without_a_fork(cluster, small_job, tmp_path):
    env = {
        "LLMBATCH_MODEL": small_job.model,
        "LLMBATCH_DEVICE": "cpu",
        "LLMBATCH_LOGPROBS": 4,
        "LLMBATCH_MAX_REJECT_FRACTION": 0.5,
    }
    traced = trace_processes(tmp_path / "trace")
    launch = ["srun", "-N2", "--gpus-per-node=8", *traced, "llmbatch", small_job.input]
    assert "2 ranks, 2 nodes" in cluster.run(*launch, env=env).stderr
    assert_same_output("rows.logprobs", small_job.expected)
    assert_no_fork(tmp_path / "trace", ranks=2)


@pytest.mark.parametrize(
    ("launch", "ranks"),
    [
        ("--gpus-per-node=8", 2),
        ("--gpus-per-node=8 --ntasks-per-node=8", 16),
        ("--gpus-per-task=1 --ntasks-per-node=8", 16),
        ("--gpus-per-task=4 --ntasks-per-node=2", 4),
    ],
)
def test_every_form_uses_all_16_gpus_once(cluster, small_job, launch, ranks):
    stderr = on_gpus(cluster, small_job, f"-N2 {launch}")
    assert mock_events(stderr, "opened") == ALL_GPUS
    assert stderr.count(f"layout: 16 GPUs, {ranks} ranks, 2 nodes: 16 replicas of 1 shard") == 1
    assert "idle" not in stderr
    assert_same_output("out", small_job.expected)


def test_a_replica_can_span_the_nodes(cluster, small_job):
    stderr = on_gpus(cluster, small_job, "-N2 --gpus-per-node=2", "--tp", 4)
    assert "1 replica of 4 shards" in stderr
    cluster.run("llmbatch", "verify", "out", "--max-reject-fraction", 0.5)


@pytest.mark.parametrize("variant", ["llama3", "qwen3.5", "qwen3-moe"])
def test_stages_across_the_nodes_store_what_one_worker_does(cluster, small_job, variant):
    job = ["llmbatch", *small_job.arguments, "--model", write_checkpoint("model", variant)]
    job += ["--device=cpu", "--store=float32"]
    cluster.run(*job, "-o", "whole")
    stderr = cluster.run("srun", "-N2", "--ntasks-per-node=2", *job, "--pp=4", "-o", "cut").stderr
    assert "2 nodes: 1 replica of 4 stages" in stderr
    assert_same_output("cut", "whole")


def test_waste_is_warned_of_with_the_flag_that_mends_it(cluster, small_job):
    stderr = on_gpus(cluster, small_job, "-N2 --gpus-per-node=8 --ntasks-per-gpu=1", "--tp", 2)
    assert "4 of the 8 GPUs allocated on n1 are idle; launch with --ntasks-per-node=1" in stderr
    assert "--gpu-bind=none" in stderr


def test_one_cpu_for_eight_gpus_is_warned_of(cluster, small_job):
    one_cpu = f"taskset -c {min(os.sched_getaffinity(0))}"
    assert "--cpus-per-gpu=4" in on_gpus(cluster, small_job, f"--gpus-per-node=8 {one_cpu}")


def test_more_ranks_than_gpus_are_refused(cluster, small_job):
    stderr = on_gpus(cluster, small_job, "--gpus-per-node=2 --ntasks-per-node=3", status=2)
    assert "3 ranks and 2 GPUs" in only_error(stderr)


def test_a_launch_without_pmix_names_the_flag(cluster, small_job):
    stderr = on_gpus(cluster, small_job, "-N2 --gpus-per-node=1 --mpi=none", status=2)
    assert "--mpi=pmix" in only_error(stderr)
    assert "--mpi=pmix" in on_gpus(
        cluster, small_job, "-N2 --gpus-per-node=1 --mpi=pmi2", status=None
    )
    assert "--mpi=pmix" in on_gpus(cluster, small_job, "--gpus-per-node=1 --mpi=none")
    assert_same_output("out", small_job.expected)


def test_a_batch_script_without_srun_is_one_rank(cluster, small_job):
    job = " ".join(map(str, [tool("mock_gpus"), *small_job.arguments, "-o", "out"]))
    cluster.run("sbatch", "--wait", "-N2", "-n4", "--gpus-per-node=2", "-o", "log", "--wrap", job)
    assert "1 of the 2 nodes allocated are idle" in Path("log").read_text()
    assert_same_output("out", small_job.expected)


def test_jobs_can_follow_each_other_in_a_shell_that_srun_started(cluster, small_job):
    job = ["llmbatch", *small_job.arguments, "--device=cpu"]
    script = '"$@" -o first && "$@" -o second && mpirun -n 2 --oversubscribe "$@" -o third'
    stderr = cluster.run("srun", "-n1", "sh", "-c", script, "sh", *job).stderr
    assert re.findall(r"layout: .*, (\d+) rank", stderr) == ["1", "1", "2"]
    for folder in ("first", "second", "third"):
        assert_same_output(folder, small_job.expected)


def test_a_killed_rank_ends_a_job_that_srun_would_leave_hanging(cluster, small_job):
    note_pid = ["sh", "-c", 'echo $$ > "pid.$SLURM_PROCID"; exec "$@"', "sh"]
    job = [tool("mock_gpus"), *small_job.arguments, "-o", "out", "--max-num-seqs=1", "--timeout=4"]
    launch = ["srun", "-N2", "--gpus-per-node=1", *note_pid, *job, "--tp", 2]
    with cluster.started(*launch, env={"MOCK_FAULT": "slow"}) as process:
        wait_for_parts("out")
        os.kill(int(Path("pid.1").read_text()), signal.SIGKILL)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert "rank 1 on n2" in stderr or "n2: task 1: Killed" in stderr
