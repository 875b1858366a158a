"""Penalties, biases, min_tokens and the thinking budget in whole jobs, with graphs and shards;
and query ids."""

import json
from pathlib import Path

import pytest

from gpu_jobs import DRY_RUN, run_jobs
from shapes import write_variant
from support import eviction, queries, steering
from support.harness import assert_same_rows, tool

SHARDS = [1, 2]
BUDGETS = [0, 1, 4]
WAYS = ["--enforce-eager", "--max-num-seqs=3 --refill --max-num-batched-tokens=50"]
SWAP_SPACES = ["--swap-space=0", "--swap-space=0.1"]
ASKED = queries.records(261)
THINKING = {"logit_bias": steering.favouring("()", 6), "temperature": 1, "n": 3}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    write_variant(model, "llama3", 64)
    budgets = [THINKING | {"thinking_token_budget": budget} for budget in BUDGETS]
    exact = (model, steering.with_prompts(steering.GREEDY + budgets), steering.MIXED_MARKS)
    exact += ("--logprobs=all", "--temperature=0", "--max-tokens=24")
    records = [a | b for a, b in zip(eviction.records(150), steering.MIXED, strict=True)]
    mixed = (model, records, *eviction.OPTIONS, steering.MIXED_MARKS)
    config = json.loads(Path(model, "config.json").read_text())
    cap = f"--kv-cache-memory-bytes={eviction.cache_bytes(config, 4 if DRY_RUN else 2)}"
    logs = {}
    roomy = {shards: (*exact, f"--tp={shards}") for shards in SHARDS}
    roomy |= {way: (*mixed, *way.split()) for way in ["", *WAYS]}
    for shards in SHARDS:
        asking = (model, ASKED, f"--tp={shards}", f"--query-ids={queries.COUNT}", "--logprobs=all")
        roomy["queries", shards] = asking
    tight = {swap: (*mixed, cap, swap) for swap in SWAP_SPACES}
    return run_jobs(roomy) | run_jobs(tight, program=tool("restless"), logs=logs), logs


@pytest.mark.parametrize("shards", SHARDS)
def test_tokens_follow_the_rules(jobs, shards):
    rows = jobs[0][shards].result()
    for row, settings in zip(rows, steering.GREEDY, strict=False):
        steering.assert_greedy_follows(row, settings)
    marks, forced = (steering.ids("("), steering.ids("))")), 0
    for row in rows[len(steering.GREEDY) :]:
        budget = BUDGETS[row.record - len(steering.GREEDY)]
        forced += steering.assert_budget_kept(row, *marks, budget)
    assert forced > 0


@pytest.mark.parametrize("way", WAYS + SWAP_SPACES)
def test_batching_and_eviction_change_no_bit(jobs, way):
    results, logs = jobs
    assert_same_rows(results[way].result(), results[""].result())
    assert way in WAYS or eviction.evictions(logs[way]).count > 0


@pytest.mark.parametrize("shards", SHARDS)
def test_queries_are_entries_of_the_whole_distribution(jobs, shards):
    rows = jobs[0]["queries", shards].result()
    queries.assert_answered(rows, rows, ASKED)
