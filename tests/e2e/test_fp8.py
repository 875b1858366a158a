"""What FP8 means for a job's identity and plan. test_accuracy.py checks its values."""

import json
import re
from pathlib import Path

import pytest

from support.checkpoints import random_tokens, write_checkpoint
from support.fp8 import SCHEMES
from support.harness import assert_same_output, llmbatch, run, write_jsonl
from support.small_jobs import gpus, on_mock_gpus, only_error


@pytest.fixture(autouse=True)
def _row():
    write_jsonl("in.jsonl", [{"input_ids": random_tokens(9)}])


def job(*arguments, status=0):
    return llmbatch(*arguments, "--model=model", "--device=cpu", "in.jsonl", status=status)


def test_a_folder_never_mixes_rounded_and_exact_parts():
    write_checkpoint("model")
    job("--quantization=fp8", "-o", "out")
    assert json.loads(Path("out/manifest.json").read_text())["settings"]["quantization"] == "fp8"
    assert '--quantization is off and was "fp8"' in only_error(job("-o", "out", status=2).stderr)


def test_a_folder_never_mixes_two_types_of_cache():
    def settings(folder):
        return json.loads(Path(folder, "manifest.json").read_text())["settings"]

    write_checkpoint("model")
    assert "with an FP8 KV cache" in job("--kv-cache-dtype=fp8", "-o", "out").stderr
    assert '--kv-cache-dtype is off and was "fp8"' in only_error(job("-o", "out", status=2).stderr)
    job("--kv-cache-dtype=auto", "-o", "plain")
    assert "kv-cache-dtype" not in settings("plain")
    assert settings("out") == settings("plain") | {"kv-cache-dtype": "fp8"}


def test_a_plan_counts_a_byte_for_each_number_in_the_cache_and_two_for_each_scale():
    def plan(cache_type):
        words = ["plan", "--json", "--model=model", "--gpus=1", "--kv-cache-memory-bytes=1000000"]
        return json.loads(llmbatch(*words, f"--kv-cache-dtype={cache_type}", "in.jsonl").stdout)

    write_checkpoint("model", head_size=64)
    plain, rounded = plan("auto"), plan("fp8")
    assert (plain["kv_cache_dtype"], rounded["kv_cache_dtype"]) == (None, "fp8")
    plain_block, rounded_block = (
        found["cache_bytes"] / (found["cache_tokens"] / 64 + 1) for found in (plain, rounded)
    )
    assert rounded_block / plain_block == (64 + 2) / (64 * 2)


def test_the_option_leaves_an_fp8_checkpoint_as_it_is():
    write_checkpoint("model", "fp8-modelopt")  # one of its MLPs is 16-bit
    job("-o", "plain")
    job("--quantization=fp8", "-o", "asked")
    assert_same_output("asked", "plain")
    job("--quantization=fp8", "-o", "plain")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_plan_from_the_declaration_alone_is_that_of_the_checkpoint(scheme):
    def weight_bytes(*options):
        return json.loads(job("plan", "--json", *options).stdout)["weight_bytes"]

    write_checkpoint("model", "qwen2", scheme=scheme)
    assert weight_bytes("--load-format=dummy") == weight_bytes()


@pytest.mark.parametrize(
    ("scheme", "declared", "limits"),
    [
        ("fbgemm", {}, {"1200"}),  # the default of Transformers' FbgemmFp8Config
        ("fbgemm", {"activation_scale_ub": 30.0}, {"30"}),
        ("modelopt-blocks", {}, set()),
    ],
)
def test_a_gpu_rounds_inputs_as_the_checkpoint_asks(scheme, declared, limits):
    """But not in a folder that 0.1.0 began, which rounded them all without a bound."""
    settings = {"quantization_config": SCHEMES[scheme].declaration | declared} if declared else {}
    write_checkpoint("model", scheme=scheme, **settings)

    def limits_in(folder):
        said = run(on_mock_gpus("--model=model", "in.jsonl", "-o", folder), env=gpus(1)).stderr
        assert ("So that all rows agree" in said) == (folder == "old")
        return set(re.findall(r"rounds an input up to (\S+)", said))

    assert limits_in("new") == limits
    manifest = json.loads(Path("new/manifest.json").read_text())
    del manifest["input_revision"], manifest["checksum"]
    Path("old").mkdir()
    Path("old/manifest.json").write_text(json.dumps(manifest))
    assert limits_in("old") == {"inf"}
