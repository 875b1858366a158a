"""Which job slurm/preemptible.sbatch requeues, with stand-ins for Slurm's commands."""

import os
from pathlib import Path

import pytest

from support.harness import ROOT, run

STAND_INS = {"srun": "exit 75", "squeue": 'echo "$2" >asked; echo RUNNING', "scontrol": 'echo "$@"'}


@pytest.mark.parametrize(
    ("array", "job"),
    [({}, "36"), ({"SLURM_ARRAY_JOB_ID": 36, "SLURM_ARRAY_TASK_ID": 3}, "36_3")],
)
def test_a_task_requeues_itself_and_not_its_array(array, job):
    for name, body in STAND_INS.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    env = {
        "PATH": f"{Path.cwd()}:{os.environ['PATH']}",
        "SLURM_JOB_ID": 36,
        "SLURM_CPUS_ON_NODE": 1,
    }
    result = run(["bash", ROOT / "slurm/preemptible.sbatch"], env=env | array, status=75)
    assert Path("asked").read_text() == f"--jobs={job}\n"
    assert result.stdout == f"requeue {job}\n"
