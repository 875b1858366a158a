"""Weights that are not in the page cache are read in large pieces, and not by page faults."""

import os
import re
from pathlib import Path

import pytest

from support.checkpoints import write_checkpoint
from support.harness import assert_same_output, llmbatch, run, write_jsonl

MIB = 1 << 20


def cached_bytes(path):
    return int(run(["fincore", "--bytes", "--noheadings", "--output=RES", path]).stdout)


def evict(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(path) > 0:
        pytest.skip("this file system keeps its files in memory")


def reads_of(weights, output, *faults):
    """The size of each read of the weights in a job."""
    trace = ["strace", "-ff", "-qq", "-s0", "-e", "trace=pread64", "-P", weights, *faults]
    rows = write_jsonl("in.jsonl", [{"input_ids": [1, 2, 3]}])
    job = ["--model", weights.parent, "--device=cpu", rows, "-o", output]
    llmbatch(*job, wrapper=[*trace, "-o", f"{output}-trace"])
    calls = "".join(path.read_text() for path in Path().glob(f"{output}-trace.*"))
    return [int(size) for size in re.findall(r"^pread64\(.*, (\d+), \d+\)", calls, re.MULTILINE)]


def test_cold_weights_are_read_once_in_large_pieces_and_cached_ones_not_at_all():
    model = write_checkpoint("model", "llama3", intermediate_size=131072, num_hidden_layers=1)
    weights = model.resolve() / "model.safetensors"
    size = weights.stat().st_size
    evict(weights)
    cold = reads_of(weights, "cold")
    # The disk's own read-ahead may have brought a piece before it was wanted.
    assert size / 2 < sum(read for read in cold if read >= MIB) <= size
    assert reads_of(weights, "warm") == []
    evict(weights)
    assert reads_of(weights, "failing", "-e", "inject=pread64:error=EIO")
    for output in ("cold", "failing"):
        assert_same_output(output, "warm")
