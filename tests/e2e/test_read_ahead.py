"""Weights on a shared file system are read in large pieces, and not by page faults."""

import re
from pathlib import Path

import pytest

from support.checkpoints import write_checkpoint
from support.harness import assert_same_output, llmbatch, run, write_jsonl

MIB = 1 << 20


def traced_job(weights, output, *faults):
    """The size of each read of the weights."""
    calls = "trace=pread64,fstatfs"
    trace = ["strace", "-ff", "-qq", "-s0", "-e", calls, "-P", weights, "-o", f"{output}-trace"]
    rows = write_jsonl("in.jsonl", [{"input_ids": [1, 2, 3]}])
    job = ["--model", weights.parent, "--device=cpu", "--threads=1", rows, "-o", output]
    llmbatch(*job, wrapper=[*trace, *(f"--inject={fault}" for fault in faults)])
    log = "".join(path.read_text() for path in Path().glob(f"{output}-trace.*"))
    return [int(size) for size in re.findall(r"pread64\(.*, (\d+), \d+\)", log)]


@pytest.fixture
def weights():
    model = write_checkpoint("model", "llama3", intermediate_size=65536, num_hidden_layers=1)
    return model.resolve() / "model.safetensors"


def test_a_file_system_that_may_be_remote_is_read_once_in_large_pieces(weights):
    size, unknown_kind = weights.stat().st_size, "fstatfs:error=ENOSYS"
    reads = traced_job(weights, "read", unknown_kind)
    assert 0.9 * size < sum(read for read in reads if read >= MIB) <= sum(reads) < 1.1 * size
    assert traced_job(weights, "failing", unknown_kind, "pread64:error=EIO")
    assert_same_output("failing", "read")


def test_a_local_disk_is_only_mapped(weights):
    kind = run(["stat", "--file-system", "--format=%T", weights]).stdout.strip()
    if kind not in ("ext2/ext3", "xfs", "btrfs", "tmpfs", "overlayfs"):
        pytest.skip(f"the tests' folder is on {kind}, which is not known to be local")
    assert traced_job(weights, "out") == []
