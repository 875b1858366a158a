"""`--quantization fp8` is as close to Transformers on the rounded weights as its 16-bit peer."""

import json

import numpy as np
import pytest
import torch

from divergence import assert_as_close, stored_logprobs, transformers_logprobs
from gpu_jobs import DEVICE, chosen, run_jobs
from records import random_records, teacher_records
from shapes import write_variant
from support import fp8, oracle
from support.checkpoints import random_tokens
from support.harness import TEACHER, assert_same_rows

# The tiny ones bring biases, experts and Gemma's gate to the FP8 GEMMs.
MODELS = ["teacher", "wide", "llama-biases", "mixtral-fused", "gemma2"]
SHARDED = {f"gemma2-tp{ranks}": ("gemma2", ranks) for ranks in (2, 4)}


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    def job(name):
        if name == "teacher":
            # It is so sure of its own text that two or three tokens would decide the verdict.
            noise = [{"input_ids": random_tokens(150, seed)} for seed in range(6)]
            return TEACHER, [record | {"id": "text"} for record in teacher_records(40)] + noise
        if name == "wide":
            folder = request.getfixturevalue("wide_model")
            vocab = json.loads((folder / "config.json").read_text())["vocab_size"]
            return folder, random_records(40, vocab)
        variant, ranks = SHARDED.get(name, (name, 1))
        folder = write_variant(tmp_path_factory.mktemp("model"), variant, 128)
        records = random_records(64 if ranks == 1 else 4)
        return folder, records, f"--tp={ranks}", "--targets=all", "--ignore-eos"

    options = ["--quantization=fp8", "--dtype=bfloat16", "--logprobs=all"]
    arguments = {name: (*job(name), *options) for name in chosen(request, "name")}
    yield {name: (arguments[name][0], job) for name, job in run_jobs(arguments).items()}
    torch.cuda.empty_cache()


@torch.no_grad()
def round_weights(reference, peer):
    for (name, exact), rough in zip(reference.named_parameters(), peer.parameters(), strict=True):
        if oracle.is_rounded_at_load(name, exact):
            rough.copy_(exact.copy_(oracle.through_fp8(exact)))


@pytest.mark.parametrize("name", [*MODELS, *SHARDED])
def test_weights_rounded_at_load(jobs, name):
    folder, job = jobs[name]
    rows = job.result()
    reference, peer = (oracle.load(folder, t, DEVICE) for t in (torch.float32, torch.bfloat16))
    unrounded = transformers_logprobs(reference, rows)
    round_weights(reference, peer)
    ours, of_weights = (
        oracle.divergences(unrounded, logprobs).cpu().numpy()
        for logprobs in (stored_logprobs(rows), transformers_logprobs(reference, rows))
    )
    label, kinds = f"{name} in FP8", [row.json["id"] or "random ids" for row in rows]
    kinds = np.repeat(kinds, [len(row.targets["position"]) for row in rows])
    for kind in np.unique(kinds):
        which = kinds == kind
        print(f"\n{label}, {which.sum()} targets of {kind}: KL from the 16-bit model", end="")
        print(f" {ours[which].mean():.2e}; weights alone {of_weights[which].mean():.2e}", end=" ")
    pooled = name == "teacher" or name in SHARDED
    assert_as_close(label, rows, reference, peer, fp8.AT_LOAD, pooled=pooled)


@pytest.mark.parametrize("name", ["llama-biases", "mixtral-fused"])
def test_shards_take_steps_of_one_token(tmp_path, name):
    """Shards load their kernels by rehearsing a step of two."""
    job = (write_variant(tmp_path, name, 128), [{"input_ids": random_tokens(6)}])
    job += ("--quantization=fp8", "--tp=2", "--max-num-seqs=1")
    jobs = run_jobs({size: (*job, f"--max-num-batched-tokens={size}") for size in (1, 64)})
    assert_same_rows(jobs[1].result(), jobs[64].result())
