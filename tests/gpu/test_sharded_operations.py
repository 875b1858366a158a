"""The C programs of this folder again, as shards of one replica on one GPU."""

import subprocess

import pytest

from gpu_jobs import DRY_RUN, ONE_GPU
from harness import BUILD, command, environment


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", ["layers", "select", "steps", "faults"])
def test_operations_in_shards(name, ranks):
    flags = ["--on-cpu", "--few"] if DRY_RUN else []
    program = BUILD / f"tests/gpu/test_{name}"
    words = command(*flags, ranks=ranks, wrapper=[ONE_GPU], program=program)
    done = subprocess.run(words, env=environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    if "skipped" in done.stdout:
        pytest.skip(done.stdout.splitlines()[0])
