"""A row as a job with a smaller `--logprobs` would have stored it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._part import Row

_VALUES_AT_ONCE = 1 << 21


def log_sum(logprobs: NDArray[Any]) -> NDArray[np.float32]:
    """Of each target's entries; -inf where there are none."""
    with np.errstate(divide="ignore"):
        total: NDArray[np.float64] = np.log(np.exp(logprobs, dtype=np.float64).sum(axis=1))
    return total.astype(np.float32)


def stored_entries(manifest: dict[str, Any]) -> int:
    """How many entries a target has in that folder."""
    return int(manifest["vocab_size" if manifest["logprobs"] == "all" else "logprobs"])


def with_best_entries(row: Row, count: int) -> Row:
    """The row with `top_ids`, `top_logprobs` and `tail_logprob` for its `count` best entries."""
    if "logprobs" in row:
        others = {name: value for name, value in row.items() if name != "logprobs"}
        return others | _best_of_all(row["logprobs"], count)
    return row | {
        "top_ids": row["top_ids"][:, :count],
        "top_logprobs": row["top_logprobs"][:, :count].astype(np.float32),
        "tail_logprob": np.logaddexp(row["tail_logprob"], log_sum(row["top_logprobs"][:, count:])),
    }


def _best_of_all(logprobs: NDArray[Any], count: int) -> Row:
    ids = np.empty((len(logprobs), count), np.int32)
    tail = np.empty(len(logprobs), np.float32)
    step = max(1, _VALUES_AT_ONCE // logprobs.shape[1])
    for first in range(0, len(logprobs), step):
        some = logprobs[first : first + step].astype(np.float32)
        best = np.argpartition(-some, count - 1, axis=1)[:, :count]
        order = np.lexsort((best, -np.take_along_axis(some, best, axis=1)))
        ids[first : first + step] = np.take_along_axis(best, order, axis=1)
        np.put_along_axis(some, best, -np.inf, axis=1)
        tail[first : first + step] = log_sum(some)
    values = np.take_along_axis(logprobs, ids, axis=1).astype(np.float32)
    return {"top_ids": ids, "top_logprobs": values, "tail_logprob": tail}
