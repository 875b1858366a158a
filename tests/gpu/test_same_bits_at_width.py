"""Batching changes no bit with experts, FP8, MXFP4, Gemma or draws, at published widths."""

import pytest

from batching import assert_same_as_all_at_once, assert_same_in_shards, run_each_way
from shapes import DUMMY, write_shape

BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
DISTILLING = ["--draws=50", "--kd-temperatures=0.5,2", "--mass=0.01"]
# A shape, what replaces members of its config.json, and the job's options.
MODELS = {
    "experts": ("Qwen3-30B-A3B", {}, []),
    "fp8-rows": ("Llama-3-8B", {}, ["--quantization=fp8"]),
    "fp8-block-experts": ("Qwen3-30B-A3B", BLOCKS, []),
    "mxfp4": ("gpt-oss-20b", {}, []),
    "latent": ("DeepSeek-R1", BLOCKS, []),
    "gemma": ("Gemma-2-9B", {}, []),
    "gemma4": ("Gemma-4-26B-A4B", {}, []),
    # A mass that these flat distributions reach within the 64 entries.
    "draws": ("Llama-3-8B", {"num_hidden_layers": 1}, DISTILLING),
}
WAYS = [
    "--max-num-seqs=1 --limit=24",
    "--max-num-seqs=7 --max-num-batched-tokens=33 --enforce-eager --limit=50",
    "--max-num-seqs=48 --max-num-batched-tokens=150 --refill",
    "--max-num-seqs=300 --max-num-batched-tokens=2000 --no-prefix-sharing",
]


@pytest.fixture(scope="module", params=MODELS)
def jobs(request, tmp_path_factory):
    shape, settings, options = MODELS[request.param]
    model = write_shape(tmp_path_factory.mktemp("model"), shape, **settings)
    return run_each_way(model, WAYS, DUMMY, *options)


@pytest.mark.parametrize("way", WAYS)
def test_batching_changes_no_bit(jobs, way):
    assert_same_as_all_at_once(jobs, way)


def test_batching_changes_no_bit_with_shards(tmp_path):
    """Four shards cut through the blocks of every expert."""
    model = write_shape(tmp_path, "Qwen3-30B-A3B", **BLOCKS)
    assert_same_in_shards(model, 4, DUMMY, *DISTILLING)
