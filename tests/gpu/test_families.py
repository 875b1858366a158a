"""Every family and feature is as close to Transformers in float32 as Transformers in 16 bits is."""

from typing import NamedTuple

import pytest
import torch

from divergence import assert_as_close
from gpu_jobs import DEVICE, chosen, run_jobs
from records import random_records
from shapes import write_variant
from support import fp8, oracle
from support.variants import GPU_VARIANTS, VARIANTS


class Case(NamedTuple):
    variant: str
    head_size: int
    dtype: str = "bfloat16"
    ranks: int = 1
    cache: str = "auto"

    def __str__(self):
        return f"{self.variant}-h{self.head_size}-{self.dtype}-tp{self.ranks}-{self.cache}"


SHARDED = {"mistral": 64, "qwen2": 64, "qwen3": 128, "mixtral": 128, "qwen3-moe": 64}
SHARDED |= {"gemma2": 256, "gemma3": 256, "smollm3": 128, "granite": 64, "phi4-mini": 128}
SHARDED |= {"fp8-blocks": 64, "fp8-channels": 128, "fp8-tensors": 64, "fp8-modelopt": 128}
SHARDED |= {"qwen2-moe": 64, "glm4.5": 128, "fp8-glm4.5-air": 64, "fp8-minimax-m2": 128}
SHARDED |= {"gemma4": 256, "gemma4-moe": 256, "olmo3": 128, "fp8-ministral3": 128}
SHARDED |= {"qwen3-vl-moe": 128, "gpt-oss": 64}
SHARDED |= {"fp8-deepseek-v3": 128, "glm4.7-flash": 128}
# The variants take the head sizes in turn, which gives each family both.
CASES = [Case(name, [64, 128][index % 2]) for index, name in enumerate(GPU_VARIANTS)]
CASES += [Case("gemma2", 256), Case("gemma3", 256)]
CASES += [Case(name, 256) for name in ("gemma4", "gemma4-moe", "gemma4-unified")]
CASES += [Case("gemma4", 256, cache="fp8"), Case("gemma4", 256, "float16")]
CASES += [Case("gemma2", 128, "float16"), Case("mixtral-fused", 64, "float16")]
CASES += [Case("fp8-blocks", 128, "float16"), Case("gpt-oss", 128, "float16")]
CASES += [Case(name, size, ranks=ranks) for ranks in (2, 4) for name, size in SHARDED.items()]
CASES += [Case("qwen2", 128, cache="fp8"), Case("gemma2", 256, cache="fp8")]
CASES += [Case("phi4-mini", 128, "float16", cache="fp8"), Case("mistral", 64, ranks=2, cache="fp8")]


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """Each case's checkpoint and job. Ranks that share a GPU take turns, so they get few steps."""
    folders, arguments = {}, {}
    for case in chosen(request, "case"):
        folders[case] = write_variant(
            tmp_path_factory.mktemp("model"), case.variant, case.head_size
        )
        options = [f"--dtype={case.dtype}", f"--tp={case.ranks}", "--targets=all", "--ignore-eos"]
        options.append(f"--kv-cache-dtype={case.cache}")
        records = random_records(64 if case.ranks == 1 else 4)
        arguments[case] = (folders[case], records, "--logprobs=all", *options)
    return folders, run_jobs(arguments)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_family(jobs, case):
    folder, job = (by_case[case] for by_case in jobs)
    if scheme := VARIANTS[case.variant].scheme:
        folder = oracle.widened(folder, "widened", scheme)
    models = [oracle.load(folder, getattr(torch, name), DEVICE) for name in ("float32", case.dtype)]
    assert_as_close(
        case,
        job.result(),
        *models,
        fp8.SCHEMES.get(scheme),
        pooled=case.ranks > 1,
        fp8_cache=case.cache == "fp8",
    )
