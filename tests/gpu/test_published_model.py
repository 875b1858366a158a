"""On trained weights, whose activations have outliers that random ones lack, a job lies no farther
from Transformers in float32 than Transformers in its type does."""

import os
from pathlib import Path

import pytest
import torch

from divergence import assert_as_close
from gpu_jobs import DEVICE, DRY_RUN, run_jobs
from support import oracle
from support.harness import ROOT

FOLDER = os.environ.get("TEST_PUBLISHED_MODEL")
DTYPES = ["bfloat16", "float16"]
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that tells whether a number is prime.",
    "A train goes 180 km in 2.5 hours. What is its mean speed?",
    "Tell a short story about a lighthouse keeper.",
]
# Prose and code of this project, of which any tokenizer makes fewer tokens than a row may have.
TEXTS, TEXT_BYTES = ["README.md", "docs/architecture.md", "src/engine/batch.c"], 480

pytestmark = pytest.mark.skipif(
    not FOLDER, reason="TEST_PUBLISHED_MODEL names no folder, such as SmolLM2-135M-Instruct's"
)


@pytest.fixture(scope="module")
def model():
    return ROOT / Path(FOLDER).expanduser()


@pytest.fixture(scope="module")
def jobs(model):
    size, steps, completions = (80, 4, 1) if DRY_RUN else (TEXT_BYTES, 96, 4)
    records = [
        {"text": (ROOT / name).read_bytes()[:size].decode(errors="ignore")} for name in TEXTS
    ]
    records += [{"prompt": text, "max_tokens": steps, "n": completions} for text in QUESTIONS]
    job = (model, records, "--chat", "--logprobs=all")
    yield run_jobs({dtype: (*job, f"--dtype={dtype}") for dtype in DTYPES})
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", DTYPES)
def test_published_weights(model, jobs, dtype):
    models = [oracle.load(model, getattr(torch, name), DEVICE) for name in ("float32", dtype)]
    assert_as_close(f"published weights, {dtype}", jobs[dtype].result(), *models)
