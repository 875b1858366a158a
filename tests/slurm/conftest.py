"""The two-node Slurm of slurm/local-cluster, up for the whole run."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.harness import BUILD, ROOT, run, started
from support.small_jobs import wait_until


class Cluster:
    def __init__(self, folder):
        self.script = ROOT / "slurm/local-cluster"
        self.env = {
            "LOCAL_CLUSTER": folder,
            "PATH": f"{BUILD}:{os.environ['PATH']}",
            "OMPI_MCA_btl": "self,vader,tcp",
        }

    def run(self, *words, env=None, **options):
        return run([self.script, "run", *words], env=self.env | (env or {}), **options)

    def started(self, *words, env=None):
        return started([self.script, "run", *words], env=self.env | (env or {}))

    def submit(self, *words, env=None):
        return self.run("sbatch", "--parsable", *words, env=env).stdout.strip()

    def show(self, job):
        """The members of the job's record, or of each of an array's tasks."""
        lines = self.run("scontrol", "--oneliner", "show", "job", job).stdout.splitlines()
        return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]

    def wait_for_end(self, job):
        def ended():
            tasks = self.show(job)
            waits = any(task["JobState"] in ("PENDING", "RUNNING", "COMPLETING") for task in tasks)
            return not waits and tasks

        return wait_until(ended, f"job {job} to end", pause=0.2)


@pytest.fixture(scope="session")
def cluster():
    if os.geteuid() != 0 or not shutil.which("slurmctld"):
        pytest.skip("the local Slurm needs root, and slurm-wlm, munge and iproute2")
    # Short, because the daemons' sockets go there.
    local = Cluster(Path(tempfile.gettempdir()) / f"llmbatch-test-{os.getpid()}")
    env = os.environ | {"LOCAL_CLUSTER": str(local.env["LOCAL_CLUSTER"])}
    try:
        subprocess.run([local.script, "up"], env=env, check=True)
        yield local
    finally:
        subprocess.run([local.script, "down"], env=env, check=True)
