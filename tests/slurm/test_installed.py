"""The README's srun line and the batch scripts, after `make install`."""

import shutil
from pathlib import Path

import pytest

from support.documents import readme_commands
from support.harness import ROOT, TEACHER, assert_same_output, llmbatch
from support.installation import first_on_path, make


@pytest.fixture
def prefix(tmp_path):
    make("install", f"PREFIX={tmp_path}/prefix")
    return tmp_path / "prefix"


def test_the_readmes_srun_line(cluster, prefix):
    Path("DIR").symlink_to(TEACHER)
    shutil.copy(ROOT / "jobs/demo/prompts.jsonl", ".")
    settings = {"LLMBATCH_DEVICE": "cpu", "LLMBATCH_MAX_TOKENS": 16}
    [line] = [line for line in readme_commands() if line.startswith("srun ")]
    job = cluster.run("bash", "-ec", line, env=first_on_path(prefix / "bin") | settings)
    assert "2 ranks, 2 nodes" in job.stderr
    llmbatch("--model", "DIR", "-o", "alone", "prompts.jsonl", env=settings)
    assert_same_output("prompts.logprobs", "alone")


def test_an_array_from_the_installed_scripts(cluster, small_job, prefix):
    script = prefix / "share/llmbatch/slurm/submit-array"
    job = [script, "0-1", "out", *small_job.arguments, "--device=cpu"]
    for job_id in cluster.run(*job, env=first_on_path(prefix / "bin")).stdout.split():
        assert {task["ExitCode"] for task in cluster.wait_for_end(job_id)} == {"0:0"}
    assert_same_output("out", small_job.expected)
