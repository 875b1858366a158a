"""Compares a row's stored values with what they should be."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

TOLERANCE = 1e-3
# Router logits that are closer than this may change places under another order of summation.
NEAR_TIE = 1e-4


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
    near_ties: np.ndarray  # the targets predicted by a token whose choice of experts is a near tie

    @classmethod
    def from_distributions(cls, tokens, logprobs, kept=None, near_ties=()):
        tokens, every = np.asarray(tokens, np.int32), np.arange(len(logprobs))
        kept = every if kept is None else np.asarray(kept)
        entropy = -(np.exp(logprobs) * logprobs).sum(-1, dtype=np.float64).astype(np.float32)
        logprob = logprobs[every, tokens[-len(logprobs) :]]
        return cls(tokens, logprob, entropy, kept, logprobs[kept], np.asarray(near_ties, int))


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


def _set_near_ties_apart(row, expected):
    """Reports them in pytest's summary, and returns the row and its expected values without."""
    ties, count = expected.near_ties, len(expected.logprob)
    assert len(ties) <= max(count // 100, 1), "too many near ties for the row to show anything"
    errors = np.abs(row.targets["logprob"][ties] - expected.logprob[ties])
    warnings.warn(
        f"routing is a near tie at {len(ties)} of {count} targets; "
        f"{(errors > TOLERANCE).sum()} of them differ, by at most {errors.max():.1e}",
        stacklevel=1,
    )
    others, kept = np.setdiff1d(np.arange(count), ties), ~np.isin(expected.kept, ties)
    rest = expected._replace(
        logprob=expected.logprob[others],
        entropy=expected.entropy[others],
        kept=np.searchsorted(others, expected.kept[kept]),
        logprobs=expected.logprobs[kept],
    )
    return replace(row, targets={name: got[others] for name, got in row.targets.items()}), rest


def assert_accurate(row, expected):
    """Fails unless every stored value is within TOLERANCE. Returns the greatest difference."""
    targets, length = row.targets, len(expected.tokens)
    np.testing.assert_array_equal(row.tokens, expected.tokens, "tokens")
    assert targets["position"].tolist() == list(range(length - len(expected.logprob), length))
    if len(expected.near_ties):
        row, expected = _set_near_ties_apart(row, expected)
        targets = row.targets
    pairs = [(name, targets[name], getattr(expected, name)) for name in ("logprob", "entropy")]
    if "logprobs" in targets:
        pairs.append(("logprobs", targets["logprobs"][expected.kept], expected.logprobs))
    else:
        assert_top_is_sound(row)
        pairs += _top_pairs(targets, expected)
    return max(_assert_near(f"record {row.record}: {name}", *pair) for name, *pair in pairs)
