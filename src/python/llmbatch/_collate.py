"""collate and collate_packed: rows to a batch of tensors."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

Rows = Sequence[Mapping[str, Any]]

NO_LABEL = -100
_PADDING = {
    "input_ids": 0,
    "labels": NO_LABEL,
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
    "query_ids": -1,
    "query_logprobs": -np.inf,
}
_INTEGERS = {"input_ids", "labels", "position", "top_ids", "draw_ids", "query_ids"}
_MATRICES = {
    "top_ids",
    "top_logprobs",
    "logprobs",
    "draw_ids",
    "draw_logprobs",
    "log_normalizer",
    "query_ids",
    "query_logprobs",
}


def collate(rows: Rows) -> dict[str, torch.Tensor]:
    """Pads rows on the right. Every tensor's first dimension is the row.

    `input_ids`, `attention_mask` and `labels` are [rows, tokens], as Transformers takes them;
    `labels` is -100 except at targets, and also where a row's own `labels` are. The members of
    `targets/` are [rows, targets, ...], and `position` is -1 past a row's last target.

    The rows are a Dataset's or the Parquet export's. Columns of text become lists.
    """
    arrays = _checked_arrays(rows)
    batch = _other_columns(rows) | _padded_batch(arrays)
    lengths = torch.tensor([len(row["input_ids"]) for row in arrays])
    mask = torch.arange(batch["input_ids"].shape[1]) < lengths[:, None]
    return batch | {"attention_mask": mask.long()}


def collate_packed(rows: Rows) -> dict[str, Any]:
    """Joins rows into one sequence, for padding-free attention.

    It is `collate`'s batch of that one sequence, but for the rows' other keys, which stay [rows].
    In place of `attention_mask`, it marks the rows in each way that Transformers reads:
    `position_ids`, `seq_idx`, `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`.
    """
    arrays = _checked_arrays(rows)
    lengths = [len(row["input_ids"]) for row in arrays]
    edges = np.cumsum([0, *lengths])
    for row, start in zip(arrays, edges[:-1], strict=True):
        row["position"] = np.where(row["position"] >= 0, row["position"] + start, -1)
    joined = {name: _joined([row[name] for row in arrays], _PADDING[name]) for name in arrays[0]}
    owner = np.repeat(np.arange(len(rows)), lengths)
    marks = {
        "position_ids": torch.from_numpy(np.arange(edges[-1]) - edges[owner])[None],
        "seq_idx": torch.from_numpy(owner).int()[None],
        "cu_seq_lens_q": torch.from_numpy(edges).int(),
        "cu_seq_lens_k": torch.from_numpy(edges).int(),
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }
    return _other_columns(rows) | _padded_batch([joined]) | marks


def masked_tokens(labels: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Where `labels` is -100. A caller's own labels may be shifted, and then they are no mask."""
    if labels.shape == ids.shape:
        labels = labels.to(ids.device)
        masked = labels == NO_LABEL
        if (masked | (labels == ids)).all():
            return masked
    warnings.warn(
        "labels do not line up with input_ids, so they mask no target; "
        f"a label is the token at its own index, or {NO_LABEL}",
        stacklevel=2,
    )
    return torch.zeros_like(ids, dtype=torch.bool)


def _checked_arrays(rows: Rows) -> list[dict[str, NDArray[Any]]]:
    """What each row has for its tokens and for its targets."""
    if not rows:
        raise ValueError("collate needs at least one row")
    if differing := {name for row in rows for name in row.keys() ^ rows[0].keys()}:
        raise ValueError(f"only some of the rows have {', '.join(sorted(differing))}")
    if "input_ids" not in rows[0] or "position" not in rows[0]:
        raise ValueError(
            "collate needs rows with input_ids and position; "
            "Transformers' Trainer removes columns unless remove_unused_columns=False"
        )
    arrays = [{name: _array(name, row[name]) for name in row if name in _PADDING} for row in rows]
    for row in arrays:
        tokens = len(row["input_ids"])
        if (row["position"] >= tokens).any():
            raise ValueError(
                "a row has a target past its last token; cut its targets with its tokens"
            )
        if (row["position"] == 0).any():
            raise ValueError("a row has a target at its first token, which nothing predicts")
        if "labels" in row and len(row["labels"]) != tokens:
            raise ValueError(f"a row has {len(row['labels']):,} labels for {tokens:,} tokens")
    return arrays


def _array(name: str, values: Any) -> NDArray[Any]:
    """Readers of Parquet give lists, tensors or arrays of arrays, and no shape to an empty one."""
    dtype = np.int32 if name in _INTEGERS else np.float32
    if len(values) == 0 and np.ndim(values) == 1:
        return np.empty((0, 0) if name in _MATRICES else 0, dtype)
    if isinstance(values, torch.Tensor):
        return values.numpy()
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values
    return np.array(list(values), dtype)


def _other_columns(rows: Rows) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name in rows[0]:
        if name in _PADDING or name == "attention_mask":
            continue
        values = [row[name] for row in rows]
        if name == "kd_temperatures":
            values = [torch.tensor(_array(name, own)) for own in values]
        is_text = any(isinstance(value, str | None) for value in values)
        batch[name] = values if is_text else default_collate(values)
    return batch


def _padded_batch(rows: Sequence[Mapping[str, NDArray[Any]]]) -> dict[str, torch.Tensor]:
    batch = {
        name: torch.from_numpy(_padded([row[name] for row in rows], _PADDING[name]))
        for name in rows[0]
    }
    ids, position = batch["input_ids"].long(), batch["position"].long()
    row, target = (position >= 0).nonzero(as_tuple=True)
    labels = torch.full_like(ids, NO_LABEL)
    labels[row, position[row, target]] = ids[row, position[row, target]]
    if "labels" in batch:
        labels[masked_tokens(batch["labels"], ids)] = NO_LABEL
    return batch | {"input_ids": ids, "labels": labels, "position": position}


def _padded(arrays: Sequence[NDArray[Any]], padding: float) -> NDArray[Any]:
    shape = map(max, zip(*(array.shape for array in arrays), strict=True))
    dtype = np.result_type(*{array.dtype for array in arrays})
    result = np.full((len(arrays), *shape), padding, dtype)
    for own, array in zip(result, arrays, strict=True):
        own[tuple(map(slice, array.shape))] = array
    return result


def _joined(arrays: Sequence[NDArray[Any]], padding: float) -> NDArray[Any]:
    """One after another. Those with fewer entries a target are padded to the widest."""
    width = map(max, zip(*(array.shape[1:] for array in arrays), strict=True))
    dtype = np.result_type(*{array.dtype for array in arrays})
    edges = np.cumsum([len(array) for array in arrays])
    result = np.full((edges[-1], *width), padding, dtype)
    for own, array in zip(np.split(result, edges[:-1]), arrays, strict=True):
        own[tuple(map(slice, array.shape))] = array
    return result
