"""The teacher's logprobs at query ids, as further entries beside its best."""

import math

import torch
from torch import Tensor

from ._divergence import Stored

# Of a logprob in float16, relative to itself.
_ROUNDING = 2.0**-11


def with_queries(stored: Stored) -> Stored:
    """Each id counts once, and the tail loses the mass of those that were in it."""
    count = stored["top_ids"].shape[1]
    ids = torch.cat([stored["top_ids"], stored["query_ids"]], 1)
    ordered, places = ids.sort(dim=1, stable=True)
    ids.scatter_(1, places[:, 1:], ordered[:, 1:].where(ordered.diff(dim=1) > 0, -1))
    asked = stored["query_logprobs"].where(ids[:, count:] >= 0, -math.inf)
    joined = {"top_ids": ids, "top_logprobs": torch.cat([stored["top_logprobs"], asked], 1)}
    if "tail_logprob" in stored:
        joined["tail_logprob"] = _remainder(stored["tail_logprob"], asked)
    return {**stored, **joined}


def _remainder(tail: Tensor, taken: Tensor) -> Tensor:
    """Rounding may swamp what is left. That then counts as the rounding's size, and not as nothing,
    which would make any student's reverse KL huge."""
    is_taken = taken.isfinite() & tail.isfinite()[:, None]
    shares = (taken - tail[:, None]).exp().where(is_taken, 0)
    doubt = (shares * taken.where(is_taken, 0).abs().clamp(min=1)).sum(1) * _ROUNDING
    return tail + (1 - shares.sum(1)).maximum(doubt).log()
