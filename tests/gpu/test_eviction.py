"""Rows that are evicted again and again store the bits of rows that never were."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest

from gpu_jobs import DRY_RUN, chosen, run_jobs
from shapes import DUMMY, write_shape, write_variant
from support import eviction
from support.harness import assert_same_rows, tool


class Case(NamedTuple):
    model: str
    head_size: int = 128
    shards: int = 1
    options: str = "--refill"

    def __str__(self):
        return f"{self.model}-h{self.head_size}-tp{self.shards}{self.options.replace(' ', '')}"


CASES = [
    Case("llama3", 64, options="--refill=false"),
    Case("qwen3-moe"),
    Case("mistral"),
    Case("gpt-oss", 64),
    Case("glm4.7-flash"),
    Case("gemma3", 256),
    Case("gemma4", 256),
    Case("gemma4-moe", 256),
    Case("glm4.5"),
    Case("fp8-minimax-m2"),
    Case("qwen2-moe", 64),
    Case("qwen3-vl-moe"),
    Case("fp8-ministral3"),
    Case("olmo3", shards=2),
    Case("Llama-3-8B"),
    Case("Llama-3-8B", options="--quantization=fp8"),
    Case("qwen2-window", shards=2),
    Case("gemma3", options="--kv-cache-dtype=fp8 --refill"),
    Case("qwen2-window", 64, 2, "--kv-cache-dtype=fp8"),
]
SWAP_SPACES = ["--swap-space=0", "--swap-space=0.5"]


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    roomy, tight, logs = {}, {}, {}
    for case in chosen(request, "case"):
        folder = tmp_path_factory.mktemp("model")
        options = [*eviction.OPTIONS, f"--tp={case.shards}", *case.options.split()]
        if case.model == "Llama-3-8B":
            write_shape(folder, case.model)
            options.append(DUMMY)
        else:
            write_variant(folder, case.model, case.head_size)
        config = json.loads(Path(folder, "config.json").read_text())
        # Ranks that share a GPU take turns, so they get few steps.
        records = eviction.records(200 if case.shards == 1 else 12)
        is_fp8 = "--kv-cache-dtype=fp8" in options
        cap = eviction.cache_bytes(config, 4 if DRY_RUN else 2, case.shards, fp8=is_fp8)
        roomy[case] = (folder, records, *options)
        for swap in SWAP_SPACES:
            tight[case, swap] = (*roomy[case], swap, f"--kv-cache-memory-bytes={cap}")
    return run_jobs(roomy), run_jobs(tight, program=tool("restless"), logs=logs), logs


@pytest.mark.parametrize("swap", SWAP_SPACES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_eviction_changes_no_bit(jobs, case, swap):
    roomy, tight, logs = jobs
    assert_same_rows(tight[case, swap].result(), roomy[case].result())
    found = eviction.evictions(logs[case, swap])
    print(case, swap, found)
    assert found.count > 0
    assert found.rebuilt_tokens > 0 if swap == SWAP_SPACES[0] else found.swapped > 0
