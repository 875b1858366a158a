"""However a GPU job is batched or spread over replicas, each row gets the same bits."""

import json

import numpy as np
import pytest

from batching import ALL_AT_ONCE, assert_same_as_all_at_once, assert_same_in_shards, run_each_way
from gpu_jobs import DEVICE, run_job
from records import MANY_RECORDS
from support.checkpoints import random_tokens, write_checkpoint
from support.harness import TEACHER, assert_same_rows, llmbatch, read_rows, write_jsonl
from support.variants import EOS

WAYS = [
    "--max-num-seqs=1 --limit=30",
    "--max-num-seqs=7 --max-num-batched-tokens=33 --limit=50",
    "--max-num-seqs=100 --max-num-batched-tokens=500",
    "--max-num-seqs=48 --max-num-batched-tokens=150 --refill",
    "--max-num-seqs=300 --no-prefix-sharing",
    "--max-num-seqs=300 --enforce-eager",
]
REPLICAS = ["--tp=1", "--max-num-seqs=64", "--part-rows=100"]


@pytest.fixture(scope="module", params=["teacher", "wide"])
def model(request, wide_model):
    return TEACHER if request.param == "teacher" else wide_model


@pytest.fixture(scope="module")
def jobs(model):
    return run_each_way(model, WAYS)


@pytest.mark.parametrize("way", WAYS)
def test_batching_changes_no_bit(jobs, way):
    assert_same_as_all_at_once(jobs, way)


def test_replicas_on_one_gpu_change_no_bit(model, jobs):
    """Threads of one rank with the wide model; ranks, each with two threads, with the teacher."""
    ranks = 2 if model == TEACHER else None
    layout = [*REPLICAS, "--workers-per-device=2"]
    assert_same_rows(run_job(model, MANY_RECORDS, *layout, ranks=ranks), jobs[ALL_AT_ONCE].result())


@pytest.mark.parametrize("shards", [2, 4])
def test_batching_changes_no_bit_with_shards(model, shards):
    assert_same_in_shards(model, shards)


@pytest.mark.parametrize("head_size", [64, 128])
def test_a_nan_does_not_reach_the_prefix_that_its_row_shares(head_size):
    """With seven query heads a group, an attention tile straddles the first block's end."""

    def poison(tensors):
        tensors["model.embed_tokens.weight"][EOS, 0] = np.nan

    model = write_checkpoint("model", "qwen2-yarn", head_size=head_size, edit=poison).resolve()
    stem = random_tokens(70)
    sound = {"input_ids": stem, "labels": [-100] * 68 + stem[68:]}
    write_jsonl("in.jsonl", [{"prompt_token_ids": [*stem[:66], EOS, *stem]}, sound])
    llmbatch("--model", model, f"--device={DEVICE}", "--store=float32", "in.jsonl", status=3)
    [row], [alone] = read_rows("in.logprobs"), run_job(model, [sound])
    np.testing.assert_array_equal(row.targets["top_logprobs"], alone.targets["top_logprobs"])


def test_a_full_batch_of_longest_rows_fits_the_plan(wide_model):
    length = json.loads((wide_model / "config.json").read_text())["max_position_embeddings"]
    prompts = [{"prompt_token_ids": random_tokens(length - 3, seed)} for seed in range(16)]
    batch = ["--max-num-seqs=16", f"--max-model-len={length}"]
    rows = run_job(wide_model, prompts, "--logprobs=1024", "--targets=all", *batch)
    assert [row.targets["top_ids"].shape for row in rows] == [(length - 1, 1024)] * 16
