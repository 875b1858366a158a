"""The batch scripts in slurm/, as users submit them."""

import json
import os
from pathlib import Path

import pytest

from support.harness import PROGRAM, ROOT, assert_same_output, part_paths, tool
from support.small_jobs import wait_for_parts, wait_until

SCRIPTS = ROOT / "slurm"


@pytest.fixture
def slow_gpus(tmp_path):
    """An environment whose llmbatch has stand-ins for GPUs. They are slow in a job's first run."""
    program = tmp_path / "bin/llmbatch"
    program.parent.mkdir()
    program.write_text(
        f'#!/bin/sh\n[ -n "$SLURM_RESTART_COUNT" ] || export MOCK_FAULT=slow\n'
        f'exec "{tool("mock_gpus")}" "$@"\n'
    )
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("script", "launch"),
    [("job", "--nodes=2"), ("job", "--ntasks-per-node=2"), ("preemptible", "--ntasks-per-node=2")],
)
def test_one_job(cluster, small_job, script, launch):
    job = [*small_job.arguments, "--device=cpu", "-o", "out"]
    cluster.run("sbatch", "--wait", launch, SCRIPTS / f"{script}.sbatch", *job)
    assert_same_output("out", small_job.expected)


@pytest.mark.parametrize(
    ("submit", "shares"),
    [(["submit-job", 2, SCRIPTS / "job.sbatch", "-o"], 1), (["submit-array", "0-1"], 2)],
    ids=["job", "array"],
)
def test_a_job_without_gpus_scans_the_input(cluster, small_job, submit, shares):
    program = Path("bin/llmbatch").resolve()
    program.parent.mkdir()
    program.write_text(
        "#!/bin/sh\n"
        '[ "$1" != prepare ] || echo "$SLURM_JOB_PARTITION $SLURM_JOB_GPUS/ $*" >asked\n'
        f'exec "{PROGRAM}" "$@"\n'
    )
    program.chmod(0o755)
    env = {"PATH": f"{program.parent}:{os.environ['PATH']}", "SBATCH_GPUS_PER_NODE": 2}
    job = [SCRIPTS / submit[0], *submit[1:], "out", *small_job.arguments, "--device=cpu"]
    for job_id in cluster.run(*job, env=env | {"PREPARE_PARTITION": "spare"}).stdout.split():
        assert {task["ExitCode"] for task in cluster.wait_for_end(job_id)} == {"0:0"}
    assert f"spare / prepare --gpus {4 // shares} --gpus-per-node 2 " in Path("asked").read_text()
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert (manifest["device"], manifest["shard_count"]) == ("", shares)
    assert_same_output("out", small_job.expected)


def test_an_array_is_verified_and_its_failed_tasks_can_be_resubmitted(cluster, small_job):
    def submit(indices):
        job = [*small_job.arguments, "--device=cpu"]
        ids = cluster.run(SCRIPTS / "submit-array", indices, "out", *job).stdout.split()
        return [{task["ExitCode"] for task in cluster.wait_for_end(job)} for job in ids]

    assert submit("1-5") == [{"0:0"}, {"0:0"}]
    assert_same_output("out", small_job.expected)
    for part in (0, 1, 4, 5):
        Path(f"out/part-{part:06}.h5").unlink()
    assert (
        json.loads(cluster.run("llmbatch", "status", "--json", "out").stdout)["resubmit"] == "1-2,5"
    )
    # One index does its own share and no more, so the check still fails.
    assert submit("5") == [{"0:0"}, {"1:0"}]
    assert len(part_paths("out")) == small_job.part_count - 3
    assert submit("1-2,5") == [{"0:0"}, {"0:0"}]
    assert_same_output("out", small_job.expected)


def submit_preemptible(cluster, small_job, env):
    launch = ["--partition=spare", "--nodes=2", "--gpus-per-node=1", "-o", "log"]
    job = [*small_job.arguments, "-o", "out", "--max-num-seqs=1"]
    job_id = cluster.submit(*launch, SCRIPTS / "preemptible.sbatch", *job, env=env)
    wait_for_parts("out")
    return job_id


@pytest.mark.parametrize("cause", ["pre-emption", "time limit"])
def test_a_stopped_job_requeues_itself_and_finishes(cluster, small_job, slow_gpus, cause):
    job = submit_preemptible(cluster, small_job, slow_gpus)
    if cause == "pre-emption":
        cluster.run("srun", "-N2", "--exclusive", "true")
    else:
        cluster.run("scancel", "--signal=USR1", job)  # what --signal sends
    wait_until(lambda: cluster.show(job)[0]["JobState"] == "PENDING", "the requeue", pause=0.2)
    assert len(part_paths("out")) < small_job.part_count
    # Slurm would hold it back for two minutes. Its next step gets the old one's id, and would be
    # ended with it.
    logs = [cluster.env["LOCAL_CLUSTER"] / f"{node}.log" for node in ("n1", "n2")]
    wait_until(
        lambda: all(f"[{job}.0] done with job" in log.read_text() for log in logs), "the step's end"
    )
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")
    [ended] = cluster.wait_for_end(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1")
    assert "stopped by SIG" in Path("log").read_text()
    assert_same_output("out", small_job.expected)


def test_a_cancelled_job_stays_cancelled(cluster, small_job, slow_gpus):
    job = submit_preemptible(cluster, small_job, slow_gpus)
    cluster.run("scancel", job)
    [ended] = cluster.wait_for_end(job)
    assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "0")
