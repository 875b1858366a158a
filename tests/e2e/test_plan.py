"""`llmbatch plan`, on the shapes of published models and against real jobs."""

import json
from pathlib import Path

import pytest

from harness import llmbatch, read_rows, write_jsonl

GIB = 1 << 30
KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
# The sizes above, the vocabulary, and the parameters that Transformers counts for such a model.
SHAPES = {
    "8B": ("llama", 4096, 14336, 32, 32, 8, 128256, 8_030_261_248),
    "70B": ("llama", 8192, 28672, 80, 64, 8, 128256, 70_553_706_496),
    "405B": ("llama", 16384, 53248, 126, 128, 8, 128256, 405_853_388_800),
    "72B": ("qwen2", 8192, 29568, 80, 64, 8, 152064, 72_706_203_648),
}


def plan(name, *arguments, status=0):
    family, *sizes, vocabulary, _ = SHAPES[name]
    config = dict(zip(KEYS.split(), sizes, strict=True))
    config |= {"model_type": family, "vocab_size": vocabulary, "max_position_embeddings": 32768}
    Path("config.json").write_text(json.dumps(config))
    write_jsonl("in.jsonl", [{"prompt_token_ids": [1] * 1024, "max_tokens": 1025}])
    result = llmbatch("plan", "--json", "--model", ".", "in.jsonl", *arguments, status=status)
    return result.stderr if status else json.loads(result.stdout)


@pytest.mark.parametrize(
    ("name", "gpus", "memory", "shards"),
    [
        ("8B", 16, 80, 1),
        ("8B", 4, 22, 2),
        ("70B", 16, 80, 4),
        ("70B", 8, 140, 2),
        ("72B", 8, 40, 8),
        ("405B", 32, 80, 16),
    ],
)
def test_the_smallest_useful_replica_is_chosen(name, gpus, memory, shards):
    got = plan(name, "--gpus", gpus, "--gpu-memory", memory)
    assert (got["tensor_parallel_size"], got["replicas"]) == (shards, gpus // shards)
    assert got["weight_bytes"] * shards == pytest.approx(2 * SHAPES[name][-1], rel=0.012)
    used = got["weight_bytes"] + got["working_bytes"] + got["cache_bytes"]
    assert 0.85 * memory * GIB < used <= got["budget_bytes"] < 0.9 * memory * GIB
    assert got["rows_at_once"] == min(1024, got["cache_tokens"] // 2048)


def test_a_model_that_cannot_fit_says_how_many_gpus_it_needs():
    assert "it needs 16 such GPUs" in plan("405B", "--gpus", 8, status=2)
    assert plan("70B")["gpus"] == 4


def test_the_counts_are_those_of_the_job(small_job):
    got = json.loads(llmbatch("plan", "--json", *small_job.arguments).stdout)
    rows = read_rows(small_job.expected)
    assert (got["records"], got["rows"], got["rejects"]) == (24, len(rows), 1)
    given = [len(r.tokens) if r.json["finish"] == "scored" else r.prompt_length for r in rows]
    assert got["tokens"] == sum(given)
    assert got["max_targets"] >= sum(len(row.targets["position"]) for row in rows)
    assert got["shapes"] == {
        "generate": {"prompt_token_ids": 8, "prompt": 8},
        "score": {"input_ids": 7},
    }
    assert got["first_rejects"][0]["line"] == 8
    text = llmbatch("plan", *small_job.arguments, "--max-reject-fraction", 0, status=3).stdout
    assert "7 to score, as input_ids" in text
