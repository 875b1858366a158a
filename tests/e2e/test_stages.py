"""Pipeline stages store what one device would."""

import pytest

from support import eviction
from support.checkpoints import write_checkpoint
from support.harness import assert_same_output, command, llmbatch, run, tool, write_jsonl
from support.small_jobs import mixed_records, only_error
from support.variants import make_config


def job(variant, records, *options):
    common = ["--device=cpu", "--threads=1", "--store=float32", "--max-reject-fraction=0.5"]
    model = write_checkpoint("model", variant)
    return ["--model", model, *common, *options, write_jsonl("in.jsonl", records)]


def in_threads(stages, shards=1):
    return [f"--pp={stages}", f"--tp={shards}", f"--workers-per-device={stages * shards}"]


def most_stages(variant):
    """A stage for each attention, and for each MLP or pair of MLPs side by side."""
    return 2 * make_config(variant)["num_hidden_layers"]


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param("llama3", marks=pytest.mark.threads),
        "gemma3",  # tied embeddings, and windows
        "gemma4-moe",  # a dense MLP beside the experts
        "olmo3",  # no norm before a sublayer
        "qwen3.5-moe",
        "fp8-deepseek-v3",
    ],
)
def test_a_cut_anywhere_changes_no_bit(variant):
    words = job(variant, mixed_records(20), "--targets=all", "--max-num-batched-tokens=64")
    llmbatch(*words, "-o", "whole")
    for stages in (2, most_stages(variant)):
        said = llmbatch(*words, *in_threads(stages), "-o", f"{stages}").stderr
        assert f"1 replica of {stages} stages of 1 shard" in said
        assert_same_output(f"{stages}", "whole")


def test_stages_of_shards_on_several_ranks_and_in_several_replicas():
    options = ["--refill", "--part-rows=5", "--presence-penalty=1", "--draws=3", "--tp=2"]
    words = job("qwen3", mixed_records(30), "--query-ids=2", *options)
    llmbatch(*words, "--workers-per-device=2", "-o", "whole")
    said = llmbatch(*words, "--pp=3", "--workers-per-device=4", "-o", "cut", ranks=3).stderr
    assert "2 replicas of 3 stages of 2 shards" in said
    assert_same_output("cut", "whole")


@pytest.mark.parametrize(
    ("variant", "option"),
    [("llama3", "--swap-space=0"), ("gemma3", "--swap-space=0.1"), ("qwen3.5", "--refill")],
)
def test_rows_are_evicted_while_their_steps_are_in_other_stages(variant, option):
    words = job(variant, eviction.records(200), *eviction.OPTIONS, "--logprobs=4")
    llmbatch(*words, "-o", "whole")
    room = eviction.cache_bytes(make_config(variant), 4)
    cramped = [*in_threads(3), f"--kv-cache-memory-bytes={room}", option, "-o", "cut"]
    said = run(command(*words, *cramped, program=tool("restless"))).stderr
    assert eviction.evictions(said).count > 0
    assert_same_output("cut", "whole")


def test_sizes_that_cannot_be_are_refused():
    words = job("llama3", mixed_records(1), "-o", "out")
    too_many = most_stages("llama3") + 1
    said = llmbatch(*words, *in_threads(too_many), status=2).stderr
    assert f"at most {too_many - 1} pipeline stages" in only_error(said)
    said = llmbatch(*words, "--pp=2", "--workers-per-device=3", status=2).stderr
    assert "pipeline-parallel size of 2 does not divide the job's 3 workers" in only_error(said)
