"""What the report says of a folder, found with a bounded amount of reading.

The totals are exact. The rest comes from a sample, which is the same at every run, and which in
a small folder is everything.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._best_entries import stored_entries, with_best_entries
from .._dataset import Dataset
from .._part import Integers, Part, Row
from .examples import Example, example

FINISHES = ("stop", "length", "scored", "truncated")

_MOST_PARTS = 32
_MOST_ROWS = 20_000  # for lengths and finishes; likewise rejects
_MOST_TARGETS = 2_000_000  # for the entropy
_MOST_ENTRIES = 16_000_000  # for the mass, though always at least one row
_LARGEST_ROW = 1 << 28  # entries; a row is read whole, and only `--logprobs all` comes near this
_MOST_K = 1024
_EXAMPLES = 8


@dataclass(frozen=True)
class Cause:
    """Rejects whose reasons differ only in numbers and quoted text."""

    count: int
    first: Row


@dataclass(frozen=True)
class Mass:
    """Of `targets` targets: at K = 1, 2, ... the mean mass, and its 5th percentile."""

    targets: int
    mean: list[float]
    low: list[float]
    mean_entries: float


@dataclass(frozen=True)
class Figures:
    folder: Path
    manifest: dict[str, Any]
    parts: list[Part]
    bytes: int
    sampled_parts: int
    finishes: NDArray[np.str_]  # these three have an item for each row of the sample
    token_counts: Integers
    target_counts: Integers
    entropy: NDArray[np.float32]
    logprob: NDArray[np.float32]
    mass: Mass | None
    causes: list[Cause]
    examples: list[Example]

    def total(self, name: str) -> int:
        return sum(getattr(part, name) for part in self.parts)


def gather_figures(rows: Dataset) -> Figures:
    """`rows` is the whole of one folder."""
    random = np.random.default_rng(0)
    parts, starts = rows._table.parts, rows._table.starts
    chosen = _spread([i for i, part in enumerate(parts) if part.rows], random)
    pool = np.concatenate([np.arange(0), *(np.arange(starts[i], starts[i + 1]) for i in chosen)])
    sample = rows.select(np.sort(random.permutation(pool)[:_MOST_ROWS]))

    facts = [(row["finish"], row["token_count"], row["target_count"]) for row in sample.details()]
    finishes = np.array([fact[0] for fact in facts], str)
    tokens, targets = np.array([fact[1:] for fact in facts], np.int64).reshape(-1, 2).T
    entries = targets * stored_entries(rows.manifests[0])

    shuffled = random.permutation(np.flatnonzero(targets))
    readable = shuffled[entries[shuffled] <= _LARGEST_ROW]
    entropy, logprob = _scalars(sample.select(_first_within(shuffled, targets, _MOST_TARGETS)))
    return Figures(
        folder=rows.folders[0],
        manifest=rows.manifests[0],
        parts=parts,
        bytes=sum(part.path.stat().st_size for part in parts),
        sampled_parts=len(chosen),
        finishes=finishes,
        token_counts=tokens,
        target_counts=targets,
        entropy=entropy,
        logprob=logprob,
        mass=_mass(sample.select(_first_within(readable, entries, _MOST_ENTRIES))),
        causes=_causes(parts, random),
        examples=_examples(sample.select(_varied(readable, finishes))),
    )


def _spread(items: Sequence[int], random: np.random.Generator) -> list[int]:
    """One from each of _MOST_PARTS equal stretches, since inputs are often sorted by source."""
    return [int(random.choice(some)) for some in np.array_split(items, _MOST_PARTS) if len(some)]


def _first_within(order: Integers, costs: Integers, budget: int) -> Integers:
    """The first rows of `order`, up to the one that uses up the budget; then ascending."""
    return np.sort(order[: np.searchsorted(np.cumsum(costs[order]), budget) + 1])


def _varied(order: Integers, finishes: NDArray[np.str_]) -> Integers:
    """The first of each finish, then the second of each, and so on."""
    turns = zip_longest(*(order[finishes[order] == finish][:_EXAMPLES] for finish in FINISHES))
    chosen = [row for turn in turns for row in turn if row is not None]
    return np.array(sorted(chosen[:_EXAMPLES]), np.int64)


def _with_columns(rows: Dataset, *names: str) -> Dataset:
    return rows.select_columns(name for name in names if name in rows.columns)


def _scalars(rows: Dataset) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    found = list(_with_columns(rows, "entropy", "logprob"))
    none = np.empty(0, np.float32)
    return (
        np.concatenate([none, *(row["entropy"] for row in found)]),
        np.concatenate([none, *(row["logprob"] for row in found)]),
    )


def _mass(rows: Dataset) -> Mass | None:
    if not len(rows):
        return None
    k = min(stored_entries(rows.manifests[0]), _MOST_K)
    best = (
        (with_best_entries(row, k) if "logprobs" in row else row)["top_logprobs"]
        for row in _with_columns(rows, "logprobs", "top_logprobs")
    )
    mass = np.concatenate(list(best), dtype=np.float32)
    mean_entries = np.isfinite(mass).sum() / len(mass)
    np.exp(mass, out=mass).cumsum(axis=1, out=mass).clip(max=1, out=mass)
    mean = mass.mean(axis=0, dtype=np.float64)
    low = [float(np.quantile(column, 0.05)) for column in mass.T]
    return Mass(len(mass), mean.tolist(), low, float(mean_entries))


def _examples(rows: Dataset) -> list[Example]:
    return [example(rows[i], details) for i, details in enumerate(rows.details())]


def _sampled_rejects(parts: Sequence[Part], random: np.random.Generator) -> Iterator[Row]:
    chosen = [parts[i] for i in _spread([i for i, p in enumerate(parts) if p.rejects], random)]
    stride = -(-sum(part.rejects for part in chosen) // _MOST_ROWS)
    return islice((reject for p in chosen for reject in p.read_rejects()), 0, None, stride or 1)


def _causes(parts: Sequence[Part], random: np.random.Generator) -> list[Cause]:
    counts: Counter[str] = Counter()
    first: dict[str, Row] = {}
    for reject in _sampled_rejects(parts, random):
        kind = re.sub(r"""\d[\d,]*|"[^"]*"| near '.*""", "", reject["reason"])
        counts[kind] += 1
        first.setdefault(kind, reject)
    return [Cause(count, first[kind]) for kind, count in counts.most_common()]
