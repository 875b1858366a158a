"""Holds a job to lie no farther from Transformers in float32 than a peer does, which is
Transformers in the job's own number formats.

The distance is the mean KL divergence over a job's targets, given the tokens that the job stored.
"""

import os

import numpy as np
import torch

import routing
from gpu_jobs import DEVICE, DRY_RUN
from support import oracle

# `make test-gpu HOPPER_KERNELS=0` passes the variable on. A dry run tries the rounding.
ROUNDS_INPUTS = os.environ.get("HOPPER_KERNELS") != "0" and (
    DRY_RUN or torch.cuda.get_device_capability() == (9, 0)
)


def transformers_logprobs(model, rows):
    def of_targets(row):
        return oracle.distributions(model, row.tokens)[(row.targets["position"] - 1).tolist()]

    return torch.cat([of_targets(row) for row in rows])


def stored_logprobs(rows):
    logprobs = torch.from_numpy(np.concatenate([row.targets["logprobs"] for row in rows]))
    logprobs = logprobs.to(DEVICE)
    assert float(logprobs.logsumexp(-1).abs().max()) < 1e-4
    return logprobs


def _tasks(rows):
    """Which targets were scored, and which generated."""
    starts = [np.inf if row.json["finish"] == "scored" else row.prompt_length for row in rows]
    generated = np.concatenate(
        [row.targets["position"] >= start for row, start in zip(rows, starts, strict=True)]
    )
    return {"scored": ~generated, "generated": generated}


def _chance(theirs):
    """Rounding to FP8 drowns all other error, and falls afresh for the job and the peer.
    Their means then differ by chance, which this allows for: four standard errors, since tokens
    that attend to the same keys share their errors, and the divergences have a long tail."""
    return 4 * np.sqrt(2 * theirs.var() / len(theirs))


def assert_as_close(
    label, rows, reference, peer, fp8_scheme=None, *, pooled=False, fp8_cache=False
):
    """Both models have the job's weights, widened if they are FP8. Where the device rounds inputs,
    the peer is changed to do so too, and likewise for an FP8 cache. `pooled` judges scored and
    generated tokens together, where a few tokens would decide for either alone; each is still
    printed."""
    rounds = fp8_scheme and ROUNDS_INPUTS and oracle.round_inputs(peer, fp8_scheme)
    if fp8_cache:
        rounds = oracle.round_cache(peer)
    if has_experts := oracle.routers(reference):
        exact, rough, ties, upset = routing.follow(reference, peer, rows)
    else:
        exact, rough = (transformers_logprobs(model, rows) for model in (reference, peer))
    ours, theirs = (oracle.divergences(exact, other) for other in (stored_logprobs(rows), rough))
    ours, theirs = ours.cpu().numpy(), theirs.cpu().numpy()

    def report(what, which):
        own, peers = ours[which].mean(), theirs[which].mean()
        print(f"\n{label}, {which.sum()} {what}: KL {own:.2e}, Transformers {peers:.2e}", end="")
        print(f", ratio {own / peers:.2f}", end=" ")
        return own / peers

    if pooled:
        for task, which in _tasks(rows).items():
            report(f"{task}, not judged alone", which)
    verdicts = []
    for task, which in ({"targets": np.full(len(ours), True)} if pooled else _tasks(rows)).items():
        ratio = report(task, which)
        bound = 1 + _chance(theirs[which]) / theirs[which].mean() if rounds else 1
        verdicts.append(ratio <= bound)
        print(f"(rounded to FP8: at most {bound:.2f}) " * bool(rounds), end="")
        print("TOO FAR " * (not verdicts[-1]), end="")
    if has_experts and ties.any():
        report(f"of them near ties, {upset.sum()} upset", ties)
    assert all(verdicts)
