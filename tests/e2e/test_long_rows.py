"""A row that is too long for the cache costs only its part, until a run has more memory."""

import json
import re
from pathlib import Path

import pytest

from support.checkpoints import random_tokens, write_checkpoint
from support.harness import assert_same_output, llmbatch, part_paths, write_jsonl
from support.small_jobs import only_error, stray_files

LENGTHS = {4: 400, 5: 500, 9: 450}


@pytest.fixture
def job():
    model = write_checkpoint("model", "qwen3", max_position_embeddings=512)
    records = [{"input_ids": random_tokens(LENGTHS.get(n, 20), n)} for n in range(15)]
    rows = write_jsonl("in.jsonl", records)
    return ["--model", model, "--device=cpu", "--logprobs", 2, "--part-rows", 3, rows]


def with_little_memory(*job, **options):
    return llmbatch(*job, "-o", "out", "--kv-cache-memory-bytes", 400_000, **options).stderr


@pytest.mark.threads
@pytest.mark.parametrize("ranks", [None, 2])
def test_the_other_parts_are_made_and_more_memory_makes_the_rest(job, ranks):
    stderr = with_little_memory(*job, "--tp", 1, status=1, ranks=ranks)
    [cache] = re.findall(r"warning: a replica has cache for a row of (\d+) tokens", stderr)
    assert "in.jsonl, line 6: the row needs cache for 500 tokens" in stderr
    assert "wrote 9 rows with 171 targets, and 0 rejects, in 3 parts" in stderr
    assert "2 parts were left out" in only_error(stderr)
    assert "a larger --tensor-parallel-size" in only_error(stderr)
    status = json.loads(llmbatch("status", "--json", "out").stdout)
    assert (status["missing_parts"], status["running"], status["jobs"]) == ([1, 3], False, [])
    common = {"file": "in.jsonl", "cache_tokens": int(cache)}
    assert status["left_out"] == [
        common | {"part": 1, "line": 6, "tokens": 500},
        common | {"part": 3, "line": 10, "tokens": 450},
    ]
    text = llmbatch("status", "out").stdout
    assert "left out  part 1, for in.jsonl, line 6: " in text
    assert "run the job again with cache for 500 tokens" in text

    kept = {path: path.stat().st_mtime_ns for path in part_paths("out")}
    assert "has cache for a row" not in llmbatch(*job, "-o", "out").stderr
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert not stray_files("out")
    llmbatch(*job, "-o", "expected")
    assert_same_output("out", "expected")


def test_each_share_answers_for_its_own_rows_and_overwrite_forgets_them(job):
    with_little_memory(*job, "--shard", "0/2", status=0)
    for _ in range(2):
        assert "2 parts were" in only_error(with_little_memory(*job, "--shard", "1/2", status=1))
    assert not Path("out/_SUCCESS").exists()
    stderr = with_little_memory(*job, "--max-model-len", 64, "--truncate", "--overwrite", status=0)
    assert "has cache for a row" not in stderr
    assert not stray_files("out")
