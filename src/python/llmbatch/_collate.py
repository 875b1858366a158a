"""collate: rows to a batch of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

_NO_LABEL = -100
_PADDING = {
    "input_ids": 0,
    "position": -1,
    "logprob": 0,
    "entropy": 0,
    "top_ids": -1,
    "top_logprobs": -np.inf,
    "tail_logprob": -np.inf,
    "logprobs": -np.inf,
    "draw_ids": -1,
    "draw_logprobs": -np.inf,
    "log_normalizer": 0,
}


def collate(rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """Pads rows on the right. Every tensor's first dimension is the row.

    `input_ids`, `attention_mask` and `labels` are [rows, tokens], as Transformers takes them;
    `labels` is -100 except at targets. The members of `targets/` are [rows, targets, ...], and
    `position` is -1 past a row's last target.
    """
    if not rows:
        raise ValueError("collate needs at least one row")
    if differing := {name for row in rows for name in row.keys() ^ rows[0].keys()}:
        raise ValueError(f"only some of the rows have {', '.join(sorted(differing))}")
    if "input_ids" not in rows[0] or "position" not in rows[0]:
        raise ValueError(
            "collate needs rows with input_ids and position; "
            "Transformers' Trainer removes columns unless remove_unused_columns=False"
        )
    batch = {
        name: torch.from_numpy(_padded([row[name] for row in rows], _PADDING[name]))
        if name in _PADDING
        else default_collate([row[name] for row in rows])
        for name in rows[0]
    }
    ids, position = batch["input_ids"].long(), batch["position"].long()
    lengths = torch.tensor([len(row["input_ids"]) for row in rows])
    if (position >= lengths[:, None]).any():
        raise ValueError("a row has a target past its last token; cut its targets with its tokens")
    if (position == 0).any():
        raise ValueError("a row has a target at its first token, which nothing predicts")
    row, target = (position >= 0).nonzero(as_tuple=True)
    labels = torch.full_like(ids, _NO_LABEL)
    labels[row, position[row, target]] = ids[row, position[row, target]]
    mask = (torch.arange(ids.shape[1]) < lengths[:, None]).long()
    return batch | {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": labels,
        "position": position,
    }


def _padded(arrays: Sequence[NDArray[Any]], padding: float) -> NDArray[Any]:
    shape = map(max, zip(*(array.shape for array in arrays), strict=True))
    dtype = np.result_type(*{array.dtype for array in arrays})
    result = np.full((len(arrays), *shape), padding, dtype)
    for own, array in zip(result, arrays, strict=True):
        own[tuple(map(slice, array.shape))] = array
    return result
