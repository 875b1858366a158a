"""The families with Gated DeltaNet layers: their accuracy, and their bits however they are run."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from divergence import assert_as_close
from gpu_jobs import DEVICE, DRY_RUN, chosen, run_job, run_jobs
from records import MANY_RECORDS, random_records
from shapes import DUMMY, write_shape
from support import eviction, fp8, hybrids, oracle
from support.checkpoints import random_tokens, write_checkpoint
from support.harness import assert_same_rows, tool
from support.variants import VARIANTS

# The cache has room for a state in each slot, so fewer let several jobs share the card.
FEW_SLOTS = "--max-num-seqs=32"
WIDE = "Qwen3.5-27B"


class Case(NamedTuple):
    model: str
    shards: int = 1
    dtype: str = "bfloat16"

    def __str__(self):
        return f"{self.model}-{self.dtype}-tp{self.shards}"

    def write(self, folder, **settings):
        """Returns the folder, and then the options of a job."""
        options = [f"--dtype={self.dtype}", f"--tp={self.shards}", FEW_SLOTS]
        if self.model == WIDE:
            return write_shape(folder, WIDE, layers=4, intermediate_size=1024), DUMMY, *options
        settings = hybrids.GPU_SIZES | {"head_size": 256} | settings
        return write_checkpoint(folder, self.model, **settings), *options


def assert_accurate(case, folder, rows):
    if scheme := VARIANTS[case.model].scheme:
        folder = oracle.widened(folder, "widened", scheme)
    models = [oracle.load(folder, getattr(torch, name), DEVICE) for name in ("float32", case.dtype)]
    assert_as_close(case, rows, *models, fp8.SCHEMES.get(scheme), pooled=case.shards > 1)


MODELS = [name for name in VARIANTS if VARIANTS[name].family in hybrids.FAMILIES]
ACCURACY_CASES = [Case(model, shards) for shards in (1, 2, 4) for model in MODELS]
ACCURACY_CASES.append(Case("qwen3.5", dtype="float16"))


@pytest.fixture(scope="module")
def accuracy_jobs(request, tmp_path_factory):
    """Ranks that share a GPU take turns, so they get few steps."""
    jobs = {}
    for case in chosen(request, "accuracy"):
        folder, *options = case.write(tmp_path_factory.mktemp("model"))
        records = random_records(64 if case.shards == 1 else 4)
        jobs[case] = (folder, records, *options, "--logprobs=all", "--targets=all", "--ignore-eos")
    return jobs, run_jobs(jobs)


@pytest.mark.parametrize("accuracy", ACCURACY_CASES, ids=str)
def test_family(accuracy_jobs, accuracy):
    arguments, job = (by_case[accuracy] for by_case in accuracy_jobs)
    assert_accurate(accuracy, arguments[0], job.result())


@pytest.mark.parametrize("case", [Case(model) for model in MODELS], ids=str)
def test_a_state_stays_accurate_over_16384_tokens(tmp_path, case):
    length = 700 if DRY_RUN else 16384
    folder, *options = case.write(tmp_path / "model", **hybrids.long_row_settings(length))
    records = [{"prompt_token_ids": random_tokens(length - 256), "max_tokens": 256}]
    options += ["--logprobs=all", "--targets=all", "--ignore-eos", f"--max-model-len={length}"]
    assert_accurate(case, folder, run_job(folder, records, *options))


BATCHING_CASES = [Case("qwen3.5"), Case("fp8-qwen3.5-moe"), Case(WIDE)]
UNSHARED = "--no-prefix-sharing"
WAYS = ["--max-num-seqs=100", "--max-num-seqs=7 --max-num-batched-tokens=33 --enforce-eager"]
WAYS.append("--max-num-batched-tokens=150 --refill")


@pytest.mark.parametrize("case", BATCHING_CASES, ids=str)
def test_batching_and_sharing_change_no_bit(tmp_path, case):
    folder, *options = case.write(tmp_path)
    records = eviction.records(4) + MANY_RECORDS[:120]
    logs = {}
    jobs = {way: (folder, records, *options, *way.split()) for way in [UNSHARED, *WAYS]}
    jobs = run_jobs(jobs, logs)
    for way in WAYS:
        assert_same_rows(jobs[way].result(), jobs[UNSHARED].result())
        assert "were shared prefixes" in logs[way]


EVICTION_CASES = [(Case("qwen3.5"), "auto"), (Case("qwen3.5"), "fp8")]
EVICTION_CASES += [(Case("qwen3.5-moe", 2), "auto"), (Case("fp8-qwen3-next"), "auto")]


@pytest.mark.parametrize(("case", "cache"), EVICTION_CASES, ids=str)
def test_eviction_changes_no_bit(tmp_path, case, cache):
    """A block holds keys and values at one time, and a part of a state at another."""
    heads = {"linear_num_key_heads": case.shards, "linear_num_value_heads": 2 * case.shards}
    folder, *options = case.write(tmp_path, **heads)
    config = json.loads(Path(folder, "config.json").read_text())
    longest = eviction.LONGEST_ROW + eviction.RECURRENT_GROWTH * (case.shards == 1)
    value_bytes = 4 if DRY_RUN else 2
    cap = eviction.cache_bytes(config, value_bytes, case.shards, longest, fp8=cache == "fp8")
    records = eviction.records(200 + eviction.RECURRENT_GROWTH if case.shards == 1 else 12)
    options += [*eviction.OPTIONS, f"--max-model-len={longest}", f"--kv-cache-dtype={cache}"]
    roomy = (folder, records, *options, "--refill")
    tight = {
        space: (*roomy, f"--swap-space={space}", f"--kv-cache-memory-bytes={cap}")
        for space in (0, 0.5)
    }
    logs = {}
    tight, expected = run_jobs(tight, logs, program=tool("restless")), run_job(*roomy)
    for job in tight.values():
        assert_same_rows(job.result(), expected)
    print(case, cache, *map(eviction.evictions, logs.values()))
    assert eviction.evictions(logs[0]).rebuilt_tokens > 0
    assert eviction.evictions(logs[0.5]).swapped > 0
