"""Compares a row's stored values with what they should be."""

from typing import NamedTuple

import numpy as np

TOLERANCE = 1e-3


def log_sum_exp(values):
    values = np.asarray(values, np.float64)
    greatest = values.max(-1, keepdims=True)
    return greatest[..., 0] + np.log(np.exp(values - greatest).sum(-1))


class Expected(NamedTuple):
    """The targets of a row, which are its last tokens."""

    tokens: np.ndarray
    logprob: np.ndarray
    entropy: np.ndarray
    kept: np.ndarray  # the targets whose whole distributions follow
    logprobs: np.ndarray

    @classmethod
    def from_distributions(cls, tokens, logprobs, kept=None):
        tokens, every = np.asarray(tokens, np.int32), np.arange(len(logprobs))
        kept = every if kept is None else np.asarray(kept)
        entropy = -(np.exp(logprobs) * logprobs).sum(-1, dtype=np.float64).astype(np.float32)
        return cls(tokens, logprobs[every, tokens[-len(logprobs) :]], entropy, kept, logprobs[kept])


def _assert_near(name, stored, expected):
    assert stored.shape == expected.shape, name
    np.testing.assert_allclose(stored, expected, 0, TOLERANCE, equal_nan=False, err_msg=name)
    return float(np.abs(stored - expected).max())


def _top_pairs(targets, expected):
    """Near ties may stand in either order, so the ids are checked through their values."""
    ids, values = targets["top_ids"][expected.kept], targets["top_logprobs"][expected.kept]
    best = -np.sort(-expected.logprobs)[:, : ids.shape[1]]
    outside = expected.logprobs.copy()
    np.put_along_axis(outside, ids, -np.inf, -1)
    yield "top_logprobs", values, best
    yield "top_ids", values, np.take_along_axis(expected.logprobs, ids, -1)
    yield "tail_logprob", targets["tail_logprob"][expected.kept], log_sum_exp(outside)


def assert_top_is_sound(row):
    """Best first, no id twice, and with the tail a whole distribution. For float32 output."""
    ids, values = row.targets["top_ids"], row.targets["top_logprobs"]
    assert (np.diff(values) <= 0).all()
    assert (np.diff(np.sort(ids)) > 0).all()
    mass = log_sum_exp(np.column_stack([values, row.targets["tail_logprob"]]))
    _assert_near("whole mass", mass, np.zeros(len(ids)))


def assert_accurate(row, expected):
    """Fails unless every stored value is within TOLERANCE. Returns the greatest difference."""
    targets, length = row.targets, len(expected.tokens)
    np.testing.assert_array_equal(row.tokens, expected.tokens, "tokens")
    assert targets["position"].tolist() == list(range(length - len(expected.logprob), length))
    pairs = [(name, targets[name], getattr(expected, name)) for name in ("logprob", "entropy")]
    if "logprobs" in targets:
        pairs.append(("logprobs", targets["logprobs"][expected.kept], expected.logprobs))
    else:
        assert_top_is_sound(row)
        pairs += _top_pairs(targets, expected)
    return max(_assert_near(f"record {row.record}: {name}", *pair) for name, *pair in pairs)
