"""Three layers of Llama-3.1-70B's width, on eight ranks and on one; and gpt-oss-120b whole.

The memory is the whole device's, as the driver reports it to this process, so nothing else may
start or end on the GPU meanwhile.
"""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import pytest
import torch

from divergence import stored_logprobs
from gpu_jobs import DRY_RUN, MAX_LENGTH, run_job
from shapes import DUMMY, TINY, write_shape
from support import oracle
from support.checkpoints import random_tokens
from support.harness import llmbatch, write_jsonl

MIB = 1 << 20
# Rows long enough that the weights, the working memory and the cache are each a large share.
LARGE = [DUMMY, "--logprobs=all", "--max-model-len=2048"]
SMALL = [DUMMY, "--max-model-len=64", "--max-num-seqs=2", "--max-num-batched-tokens=64"]
# The plan leaves this much of a GPU for the context, cuBLASLt and NCCL, and as much in reserve.
ALLOWANCE = 1024 * MIB
PARTS = ["weight_bytes", "working_bytes", "cache_bytes"]


class Measured(NamedTuple):
    rows: list
    planned: list  # a rank's bytes, by PARTS
    taken: float  # a rank's bytes at the peak


def free_bytes():
    return 0 if DRY_RUN else torch.cuda.mem_get_info()[0]


def measure(model, records, options, ranks):
    # The plan must have run_job's default length too.
    options = [f"--max-model-len={MAX_LENGTH}", *options, f"--tp={ranks}"]
    inputs = write_jsonl(model / "in.jsonl", records)
    plan = json.loads(llmbatch("plan", "--json", "--model", model, *options, inputs).stdout)
    least = before = free_bytes()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_job, model, records, *options)
        while wait([job], 0.005).not_done:
            least = min(least, free_bytes())
    return Measured(job.result(), [plan[part] for part in PARTS], (before - least) / ranks)


def to_score(row):
    first, tokens = int(row.targets["position"][0]), row.tokens.tolist()
    return {"input_ids": tokens, "labels": [-100] * first + tokens[first:]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_shape(tmp_path_factory.mktemp("large"), "Llama-3.1-70B", layers=3)


@pytest.fixture(scope="module")
def jobs(model):
    """By ranks. The one rank scores what the eight scored and generated."""
    records = [{"input_ids": random_tokens(70)}]
    records += [{"prompt_token_ids": random_tokens(n, n), "max_tokens": 3} for n in range(58, 68)]
    eight = measure(model, records, LARGE, 8)
    return {8: eight, 1: measure(model, [to_score(row) for row in eight.rows], LARGE, 1)}


def test_eight_ranks_agree_with_one(model, jobs):
    """Transformers cannot make dummy weights, but float16 errs 64 times less than bfloat16."""
    records = [to_score(row) for row in jobs[8].rows]
    exact = stored_logprobs(run_job(model, records, DUMMY, "--logprobs=all", "--dtype=float16"))
    one, eight = (stored_logprobs(jobs[ranks].rows) for ranks in (1, 8))
    alone, sharded, apart = (
        float(oracle.divergences(*pair).mean())
        for pair in [(exact, one), (exact, eight), (one, eight)]
    )
    print(f"\n70B's width, {len(exact)} targets: KL from one rank in float16", end="")
    print(f" {alone:.2e} on one rank, {sharded:.2e} on eight; between them {apart:.2e}", end=" ")
    # Shards round two of a layer's results twice. A dry run has only float32's own error.
    assert sharded <= max(2 * alone, 1e-9)


@pytest.mark.parametrize("ranks", [1, 8])
def test_the_memory_taken_is_the_plans(jobs, ranks, tmp_path):
    """The plan's figure leaves out what CUDA and NCCL take for any model. A tiny one shows that."""
    tiny = write_shape(tmp_path, "Llama-3.1-70B", layers=1, **TINY)
    # Enough steps that the polling cannot miss the peak.
    records = [{"prompt_token_ids": [5], "max_tokens": 2 if ranks > 1 else 60}] * 2
    small, large = measure(tiny, records, SMALL, ranks), jobs[ranks]
    overhead, planned = small.taken - sum(small.planned), sum(large.planned)
    parts = " + ".join(f"{part / MIB:.0f}" for part in large.planned)
    print(f"\n70B's width, MiB a rank of {ranks}: planned {planned / MIB:.0f} ({parts}),", end="")
    print(f" taken {large.taken / MIB:.0f}, of which CUDA and NCCL {overhead / MIB:.0f}", end="")
    print(f"; the rest is {(large.taken - overhead) / planned:.3f} of the plan", end=" ")
    if DRY_RUN:
        pytest.skip("only a GPU has memory of its own to measure")
    assert large.taken - overhead == pytest.approx(planned, rel=0.03)
    assert 0 < overhead <= 2 * ALLOWANCE


def test_gpt_oss_120b_runs_whole_in_its_planned_memory(tmp_path):
    experts, layers = (8, 2) if DRY_RUN else (128, 36)
    model = write_shape(tmp_path, "gpt-oss-20b", layers, num_local_experts=experts)
    records = [{"prompt_token_ids": random_tokens(200, n), "max_tokens": 20} for n in range(40)]
    got = measure(model, records, [DUMMY, "--max-num-seqs=40"], 1)
    planned = sum(got.planned)
    print(f"\ngpt-oss-120b, MiB: planned {planned / MIB:.0f}, taken {got.taken / MIB:.0f}", end=" ")
    assert [len(row.tokens) for row in got.rows] == [220] * 40
    if DRY_RUN:
        pytest.skip("only a GPU has memory of its own to measure")
    assert got.taken == pytest.approx(planned, rel=0.03)
