"""The C programs of this folder again, as shards of one replica on one GPU."""

import pytest

from gpu_jobs import DRY_RUN, LOOPBACK
from support.harness import BUILD, command, run

# NCCL refuses two ranks on one GPU of one host.
OWN_HOST = ["sh", "-c", 'NCCL_HOSTID=rank$PMIX_RANK exec "$@"', "sh"]


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    "name",
    ["attention", "gemm", "layers", "residual", "select", "shards", "steering", "steps", "faults"],
)
def test_operations_in_shards(name, ranks):
    flags = ["--on-cpu", "--few"] if DRY_RUN else []
    program = BUILD / f"tests/gpu/test_{name}"
    words = command(*flags, ranks=ranks, wrapper=OWN_HOST, program=program)
    done = run(words, env=LOOPBACK)
    if "skipped" in done.stdout:
        pytest.skip(done.stdout.splitlines()[0])


def test_eight_shards_leave_nccl_room_for_the_same_bits():
    test_operations_in_shards("shards", 8)
