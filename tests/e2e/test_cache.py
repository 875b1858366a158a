"""Rows take KV cache as they grow, and wait when it runs short, with no bit changed."""

import json
import re

import pytest

from support import eviction, hybrids
from support.checkpoints import make_config, random_tokens, write_checkpoint
from support.harness import assert_same_output, command, llmbatch, run, tool, write_jsonl
from support.small_jobs import gpus, on_mock_gpus, only_error
from support.variants import VARIANTS


def job(variant, *options, records=None):
    model = write_checkpoint("model", variant)
    common = ["--device=cpu", "--threads=1", "--store=float32", "--logprobs=4"]
    return [
        "--model",
        model,
        *common,
        *options,
        write_jsonl("in.jsonl", records or eviction.records(200)),
    ]


def cap(variant, **keywords):
    return f"--kv-cache-memory-bytes={eviction.cache_bytes(make_config(variant), 4, **keywords)}"


@pytest.mark.parametrize(
    ("variant", "shards", "policy", "cache_type"),
    [
        ("llama3", 1, "--refill=false", "auto"),
        ("llama3", 1, "--refill", "auto"),
        ("gemma3", 1, "--refill", "auto"),
        ("gemma3", 1, "--refill", "fp8"),
        ("gpt-oss-16-bit", 1, "--refill", "auto"),
        ("qwen3.5-moe", 2, "--refill", "auto"),
        ("fp8-minimax-m2", 2, "--refill", "auto"),
        ("glm4.7-flash", 1, "--refill", "auto"),
        ("fp8-qwen3-next", 1, "--refill", "auto"),
        ("gemma4-moe", 1, "--refill", "auto"),
        ("glm4.5", 1, "--refill", "auto"),
        ("qwen2-moe", 1, "--refill", "auto"),
        ("qwen3-vl-moe", 1, "--refill", "auto"),
        ("fp8-ministral3", 1, "--refill", "auto"),
        ("olmo3", 1, "--refill", "auto"),
        pytest.param("qwen2-window", 2, "--refill=false", "auto", marks=pytest.mark.threads),
    ],
)
def test_rows_that_are_evicted_again_and_again_keep_their_bits(variant, shards, policy, cache_type):
    more = eviction.RECURRENT_GROWTH * (VARIANTS[variant].family in hybrids.FAMILIES)
    longest = eviction.LONGEST_ROW + more
    words = job(variant, *eviction.OPTIONS, records=eviction.records(200 + more))
    words += [f"--tp={shards}", f"--workers-per-device={shards}"]
    words += [f"--kv-cache-dtype={cache_type}", f"--max-model-len={longest}"]
    roomy = llmbatch(*words, "-o", "roomy").stderr
    assert "no row waited" in roomy
    words += [policy, cap(variant, shards=shards, tokens=longest, fp8=cache_type == "fp8")]

    def run_restless(*options):
        found = eviction.evictions(run(command(*words, *options, program=tool("restless"))).stderr)
        assert found.count > 12, "more than there are rows"
        return found

    rebuilt = run_restless("--swap-space=0", "-o", "rebuilt")
    assert rebuilt.swapped == 0 and rebuilt.rebuilt_tokens > 1000
    assert_same_output("rebuilt", "roomy")

    swapped = run_restless("--swap-space=0.01", "-o", "swapped")
    assert swapped.swapped > 0 and swapped.rebuilt_tokens == 0
    assert_same_output("swapped", "roomy")


def test_a_high_limit_does_not_keep_short_answers_from_running_together():
    records = [{"prompt_token_ids": random_tokens(5, seed)} for seed in range(64)]
    stops = ",".join(map(str, range(3, 259, 8)))
    words = job("llama3", "--max-tokens=1000", f"--stop-token-ids={stops}", records=records)
    # Reserving for the limit would let two rows run.
    said = llmbatch(*words, "--refill", "--max-num-seqs=16", cap("llama3", tokens=2048)).stderr
    assert float(re.search(r"([\d.]+)% of its 16 slots", said)[1]) > 90


@pytest.mark.parametrize("variant", ["mistral", "gemma3"])
def test_layers_with_a_window_keep_only_their_window(variant):
    records = [{"input_ids": random_tokens(1000)}, {"prompt_token_ids": random_tokens(990, 1)}]
    words = job(variant, "--max-tokens=10", "--ignore-eos", records=records)
    llmbatch(*words, "-o", "roomy")
    llmbatch(*words, cap(variant, tokens=450), "-o", "small")
    assert_same_output("small", "roomy")


@pytest.mark.parametrize("max_tokens", [512, 2048])
def test_a_gpu_job_plans_swap_space_only_for_long_answers(max_tokens):
    words = job("llama3", f"--max-tokens={max_tokens}", records=eviction.records(20))
    llmbatch(*words, "-o", "cpu")
    on_gpu = on_mock_gpus(*words, "--device=cuda", "--max-num-batched-tokens=64", cap("llama3"))
    said = run([*on_gpu, "-o", "gpu"], env=gpus(1)).stderr
    assert ("of swap space on the host" in said) == (max_tokens == 2048)
    assert_same_output("gpu", "cpu")


def test_the_plan_obeys_the_cap():
    limit = eviction.cache_bytes(make_config("llama3"), 2, tokens=640)
    words = job("llama3", "--gpus=1", f"--kv-cache-memory-bytes={limit}")
    plan = json.loads(llmbatch("plan", "--json", *words).stdout)
    assert (plan["cache_bytes"], plan["cache_tokens"]) == (limit, 640)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--kv-cache-memory-bytes=1000", "--kv-cache-memory-bytes must be at least 65536"),
        ("--swap-space=1000000", "--swap-space asks for"),
    ],
)
def test_sizes_that_cannot_be_had_are_refused(option, message):
    assert message in only_error(llmbatch(*job("llama3", option), status=2).stderr)


def test_the_summary_says_when_the_cache_limits_the_batch_without_an_eviction():
    records = [{"prompt_token_ids": random_tokens(300, seed), "max_tokens": 9} for seed in range(3)]
    said = llmbatch(*job("llama3", *eviction.OPTIONS, cap("llama3"), records=records)).stderr
    assert "it limited the batch for" in said and "no row was evicted" in said
