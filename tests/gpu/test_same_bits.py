"""However a GPU job is batched or spread over replicas, each row gets the same bits."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from checkpoints import EOS, random_tokens, rows_with_shared_prefixes, write_checkpoint
from gpu_jobs import DEVICE, DRY_RUN, run_job, run_jobs
from harness import TEACHER, assert_same_rows, llmbatch, read_rows, write_jsonl

SHORT_ROWS = 30 if DRY_RUN else 1100
RECORDS = rows_with_shared_prefixes() + [
    {"prompt_token_ids": random_tokens(1 + seed % 23, seed), "max_tokens": 2 + seed % 5}
    for seed in range(SHORT_ROWS)
]
ALL_AT_ONCE = "--max-num-seqs=1024 --max-num-batched-tokens=8192"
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
    return run_jobs({way: (model, RECORDS, *way.split()) for way in [ALL_AT_ONCE, *WAYS]})


@pytest.mark.parametrize("way", WAYS)
def test_batching_changes_no_bit(jobs, way):
    rows, expected = jobs[way].result(), jobs[ALL_AT_ONCE].result()
    limit = int(way.partition("--limit=")[2] or len(RECORDS))
    assert_same_rows(rows, [row for row in expected if row.record < limit])


def test_replicas_on_one_gpu_change_no_bit(model, jobs):
    """Threads of one rank with the wide model; ranks, each with two threads, with the teacher."""
    ranks = 2 if model == TEACHER else None
    layout = [*REPLICAS, "--workers-per-device=2"]
    assert_same_rows(run_job(model, RECORDS, *layout, ranks=ranks), jobs[ALL_AT_ONCE].result())


@pytest.mark.parametrize("shards", [2, 4])
def test_batching_changes_no_bit_with_shards(model, shards):
    """A sum of four depends on its order, which NCCL would choose by the size of the step. The
    larger step here is also cut in halves, whose sums overlap the arithmetic."""
    records = [record | {"max_tokens": 2} for record in RECORDS[:3]] + [RECORDS[-1]]
    records += [{"input_ids": random_tokens(length, length)} for length in (9, *range(499, 504))]
    ways = ["--max-num-seqs=4 --max-num-batched-tokens=1000 --refill", ALL_AT_ONCE]
    with ThreadPoolExecutor() as pool:
        job = partial(run_job, model, records, f"--tp={shards}", ranks=shards)
        few, many = pool.map(lambda way: job(*way.split()), ways)
    assert_same_rows(few, many)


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


@pytest.mark.skipif(DRY_RUN, reason="compute-sanitizer needs a GPU")
def test_compute_sanitizer_finds_nothing():
    assert shutil.which("compute-sanitizer")
    model = write_checkpoint("model", "qwen3-yarn", head_size=128).resolve()
    records = [record | {"top_k": 50, "min_p": 0.01} for record in RECORDS[:6]] + [RECORDS[18]]
    job = (model, records, "--max-num-seqs=8", "--max-num-batched-tokens=150", "--refill")
    wrapper = ["compute-sanitizer", "--error-exitcode", 9]
    assert_same_rows(run_job(*job, wrapper=wrapper), run_job(*job))
