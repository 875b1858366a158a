"""kd_loss in 16 bits, at infinite logits, and within its memory."""

import math

import numpy as np
import pytest
import torch

from llmbatch import _loss, collate, kd_loss
from loss_oracle import (
    DIVERGENCES,
    TAILS,
    TEMPERATURES,
    Allocations,
    assert_same_loss,
    divergence_of,
)


def test_a_tail_that_rounding_swamps_keeps_its_size():
    """At temperature 0.5 it holds 1e-7, and float16 leaves the entries' sum off by far more."""
    teacher = torch.tensor([0.52, 0.479, *[0.001 / 18] * 18], dtype=torch.float64).log()
    row = {
        "input_ids": np.zeros(2, "i4"),
        "position": np.ones(1, "i4"),
        "top_ids": np.array([[0, 1]], "i4"),
        "top_logprobs": teacher[None, :2].numpy().astype("f2"),
        "tail_logprob": np.log([0.001], dtype="f4"),
        "log_normalizer": (teacher / 0.5).logsumexp(0).reshape(1, 1).float().numpy(),
        "kd_temperatures": np.array([0.5], "f4"),
        "vocab_size": 20,
    }
    logits = torch.zeros(1, 2, 20)
    loss = kd_loss(logits, collate([row]), divergence="reverse", temperature=0.5)
    p = (teacher / 0.5).softmax(0)
    q = torch.tensor([0.05, 0.05, 0.9], dtype=torch.float64)
    expected = divergence_of(torch.cat([p[:2], p[2:].sum(0, True)]), q, "reverse")
    assert abs(loss - expected) < math.log(20)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_logits_are_computed_in_float32(batch_of, logits, dtype):
    half = logits.detach().to(dtype).requires_grad_()
    single = half.detach().float().requires_grad_()
    with torch.autocast("cpu", dtype):
        loss = kd_loss(half, batch_of("half"), tail="draws")
    expected = kd_loss(single, batch_of("half"), tail="draws")
    (1024 * (loss + expected)).backward()
    assert loss.dtype == torch.float32
    assert loss == expected
    assert torch.equal(half.grad, single.grad.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("job", ["dense", "mass", "whole"])
def test_gradients_are_finite(batch_of, logits, job, divergence, dtype):
    batch, masked = batch_of(job), logits.detach().clone()
    masked[..., 1::3] = -math.inf
    if job == "dense":
        batch["logprobs"][..., ::2] = -math.inf
    larger = torch.nn.functional.pad(masked, (0, 9))
    for student in masked, larger, masked[..., :2], 300 * logits.detach():
        for tail in TAILS:
            for temperature in TEMPERATURES:
                given = student.to(dtype).requires_grad_()
                loss = kd_loss(
                    given, batch, divergence=divergence, tail=tail, temperature=temperature
                )
                assert loss.isfinite()
                assert torch.autograd.grad(loss, given)[0].isfinite().all()


def test_chunks_change_nothing_and_bound_the_memory(batch_of, logits, monkeypatch):
    batch, wide = batch_of("top"), torch.nn.functional.pad(logits, (0, 9000))
    expected = kd_loss(wide, batch, tail="draws")
    monkeypatch.setattr(_loss, "_CHUNK_ELEMENTS", 2 * wide.shape[2])
    assert_same_loss(kd_loss(wide, batch, tail="draws"), expected.double(), wide)
    half = wide.detach().bfloat16().requires_grad_()
    with Allocations(half) as allocations:
        torch.autograd.grad(kd_loss(half, batch, tail="draws"), half)
    assert (
        half.nbytes
        <= allocations.peak
        < half.nbytes + 8 * 4 * _loss._CHUNK_ELEMENTS
        < 2 * half.nbytes
    )
