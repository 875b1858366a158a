"""What both losses measure: the targets that count, the divergence at each, and their reduction."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from ._collate import masked_tokens
from ._divergence import (
    FORWARD,
    REVERSE,
    Divergence,
    bucketed,
    dense,
    jensen_shannon,
    renormalized,
    sampled,
)
from ._queries import with_queries

Batch = Mapping[str, Tensor]
DivergenceName = Literal["forward", "reverse", "jsd"]
TailName = Literal["bucket", "renormalize", "draws", "sampled"]
Reduction = Literal["mean", "sum", "none"]

_REDUCTIONS = ("mean", "sum", "none")
_ENTRIES = ("top_ids", "top_logprobs")
_QUERIES = ("query_ids", "query_logprobs")
_TAILS = {
    "bucket": (bucketed, (*_ENTRIES, "tail_logprob")),
    "renormalize": (renormalized, _ENTRIES),
    "draws": (bucketed, (*_ENTRIES, "tail_logprob", "draw_ids", "draw_logprobs")),
    "sampled": (sampled, ("logprob",)),
}


class Objective:
    """A batch and a loss's options. Its targets are those that `labels` leaves, row after row."""

    def __init__(
        self,
        batch: Batch,
        divergence: DivergenceName,
        beta: float | None,
        tail: TailName,
        temperature: float,
        reduction: Reduction,
        target_count: int | Tensor | None,
    ) -> None:
        self._divergence, self._temperature = _divergence_of(divergence, beta), temperature
        _check_options(divergence, tail, temperature, reduction, target_count)
        is_dense = "logprobs" in batch and tail != "sampled"
        self._measure, names = (dense, ("logprobs",)) if is_dense else _TAILS[tail]
        if "top_ids" in names and "query_ids" in batch:
            names = (*names, *_QUERIES)
        if missing := [name for name in names if name not in batch]:
            advice = "; run the job with --draws" if missing[0].startswith("draw") else ""
            raise ValueError(f"the batch has no {missing[0]}, which tail={tail!r} needs{advice}")
        if (
            self._measure is renormalized
            and batch["top_ids"].shape[2] == 1
            and "query_ids" not in names
        ):
            raise ValueError(
                "the job stored one entry a target, so tail='renormalize' would give 0 for any "
                "student; use another tail"
            )
        self._stored = {name: batch[name] for name in names}
        if self._measure is bucketed and temperature != 1:
            self._stored |= _tempering(batch, temperature)
        if self._measure is sampled:
            self._stored["token"] = batch["input_ids"].gather(1, batch["position"].clamp(min=0))
        self._reduction, self._target_count = reduction, target_count
        self._shape = batch["input_ids"].shape
        self._row, self._target = _counted(batch).nonzero(as_tuple=True)
        self._position = batch["position"][self._row, self._target]

    def sources(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """For each target, the row and the token whose output predicts it. No two are the same."""
        return self._row.to(device), (self._position - 1).to(device)

    def divergences(self, logits: Tensor, chunk: slice) -> Tensor:
        """At those targets, from their logits as [targets, vocabulary]. In float32 at least."""
        dtype = torch.promote_types(logits.dtype, torch.float32)
        stored: Mapping[str, Tensor] = {
            name: values[self._row[chunk], self._target[chunk]].to(
                logits.device, dtype if values.is_floating_point() else torch.int64
            )
            for name, values in self._stored.items()
        }
        if "query_ids" in stored:
            stored = with_queries(stored)
        student = logits.to(dtype)
        if self._temperature != 1:
            student = student / self._temperature
        return self._measure(student, stored, self._divergence, self._temperature)

    def reduce(self, divergences: Tensor) -> Tensor:
        device = divergences.device
        if self._reduction == "none":
            places = (self._row.to(device), self._position.to(device))
            return divergences.new_zeros(self._shape).index_put(places, divergences)
        if self._reduction == "sum":
            return divergences.sum()
        given = len(divergences) if self._target_count is None else self._target_count
        count = torch.as_tensor(given, device=device).reshape(())
        return divergences.sum() / count.where(count != 0, 1)


def _divergence_of(name: str, beta: float | None) -> Divergence:
    if name == "jsd":
        if beta is not None and not 0 <= beta <= 1:
            raise ValueError(f"beta is {beta}, and must be from 0 to 1")
        return jensen_shannon(0.5 if beta is None else beta)
    if name not in ("forward", "reverse"):
        raise ValueError(f"divergence is {name!r}, not one of forward, reverse, jsd")
    if beta is not None:
        raise ValueError(f"beta is for divergence='jsd', and divergence is {name!r}")
    return FORWARD if name == "forward" else REVERSE


def _check_options(
    divergence: str, tail: str, temperature: float, reduction: str, target_count: object
) -> None:
    if tail not in _TAILS:
        raise ValueError(f"tail is {tail!r}, not one of {', '.join(_TAILS)}")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature is {temperature}, and must be above 0")
    if tail == "sampled" and (divergence != "reverse" or temperature != 1):
        raise ValueError("tail='sampled' estimates only divergence='reverse', at temperature 1")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, not one of {', '.join(_REDUCTIONS)}")
    if reduction != "mean" and target_count is not None:
        raise ValueError(f"target_count divides a mean, and reduction is {reduction!r}")


def _counted(batch: Batch) -> Tensor:
    """Which of [rows, targets] are targets that `labels` does not mask."""
    position = batch["position"]
    is_target = position >= 0
    if batch.get("labels") is None:
        return is_target
    masked = masked_tokens(batch["labels"], batch["input_ids"]).to(position.device)
    return is_target & ~masked.gather(1, position.clamp(min=0).long())


def _tempering(batch: Batch, temperature: float) -> dict[str, Tensor]:
    """What gives the tail's mass at the temperature, as [rows, targets, 1]."""
    position = batch["position"]
    stored = batch.get("kd_temperatures", torch.empty(len(position), 0))
    matches = (stored - temperature).abs() <= 1e-6 * temperature
    if not matches.any(1).all():
        listed = ",".join(f"{value:g}" for value in stored[0].tolist())
        has = f"log_normalizer only for {listed}" if listed else "no log_normalizer"
        raise ValueError(
            f"the tail's mass at temperature {temperature:g} is not known: the batch has "
            f"{has}; add {temperature:g} to the job's --kd-temperatures, or use tail='renormalize'"
        )
    if "seq_idx" in batch:  # packed, so one sequence has the targets of every row
        row = batch["seq_idx"].gather(1, position.clamp(min=0)).long()
    else:
        row = torch.arange(len(position), device=position.device)[:, None].expand_as(position)
    return {
        "log_normalizer": batch["log_normalizer"].gather(2, matches.int().argmax(1)[row, None]),
        "vocab_size": batch["vocab_size"].float()[row, None],
    }
