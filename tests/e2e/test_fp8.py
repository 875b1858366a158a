"""What FP8 means for a job's identity and plan. test_accuracy.py checks its values."""

import json
from pathlib import Path

import pytest

from support.checkpoints import random_tokens, write_checkpoint
from support.fp8 import SCHEMES
from support.harness import assert_same_output, llmbatch, write_jsonl
from support.small_jobs import only_error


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
