"""kd_loss: the divergence of a student from the stored teacher."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._divergence import DIVERGENCES, bucketed, dense, renormalized

# How many logits are in float32 at once.
_CHUNK_ELEMENTS = 1 << 24
_ENTRIES = ("top_ids", "top_logprobs")
_TAILS = {
    "bucket": (bucketed, (*_ENTRIES, "tail_logprob")),
    "renormalize": (renormalized, _ENTRIES),
    "draws": (bucketed, (*_ENTRIES, "tail_logprob", "draw_ids", "draw_logprobs")),
}


def kd_loss(
    logits: Tensor,
    batch: Mapping[str, Tensor],
    *,
    divergence: Literal["forward", "reverse", "jsd"] = "forward",
    tail: Literal["bucket", "renormalize", "draws"] = "bucket",
    temperature: float = 1.0,
    target_count: int | Tensor | None = None,
) -> Tensor:
    """The mean divergence per target, in nats.

    Args:
        logits: The student's for `batch["input_ids"]`, [rows, tokens, vocabulary], not shifted.
        batch: From `collate`, on any device.
        divergence: KL(teacher || student), KL(student || teacher), or Jensen-Shannon's.
        tail: What becomes of the tokens that are not stored. They are one outcome; or both sides
            are renormalised over the stored entries; or the job's `--draws` estimate their part
            without bias. With `--logprobs all` there is no tail, and the loss is exact.
        temperature: Softens both sides. The loss is not multiplied by its square.
        target_count: What to divide the sum by, in place of this batch's number of targets.
    """
    _check_arguments(logits, batch, divergence, tail, temperature)
    measure, names = (dense, ("logprobs",)) if "logprobs" in batch else _TAILS[tail]
    if missing := [name for name in names if name not in batch]:
        advice = "; run the job with --draws" if missing[0].startswith("draw") else ""
        raise ValueError(f"the batch has no {missing[0]}, which tail={tail!r} needs{advice}")
    if measure is renormalized and batch["top_ids"].shape[2] == 1:
        raise ValueError(
            "the job stored one entry a target, so tail='renormalize' would give 0 for any "
            "student; use another tail"
        )
    per_target = {name: batch[name] for name in names}
    if measure is bucketed and temperature != 1:
        per_target |= _tempering(batch, temperature)

    row, target = (batch["position"] >= 0).nonzero(as_tuple=True)
    source = batch["position"][row, target] - 1
    dtype = torch.promote_types(logits.dtype, torch.float32)

    def chunk_sum(own_logits: Tensor, chunk: slice) -> Tensor:
        stored = {
            name: values[row[chunk], target[chunk]].to(
                logits.device, dtype if values.is_floating_point() else torch.int64
            )
            for name, values in per_target.items()
        }
        student = own_logits.to(dtype) if temperature == 1 else own_logits.to(dtype) / temperature
        return measure(student, stored, DIVERGENCES[divergence], temperature).sum()

    total: Tensor = _SumOverChunks.apply(  # type: ignore[no-untyped-call]
        logits, row.to(logits.device), source.to(logits.device), chunk_sum
    )
    count = torch.as_tensor(len(row) if target_count is None else target_count, device=total.device)
    return total / count.reshape(()).where(count.reshape(()) != 0, 1)


def _check_arguments(
    logits: Tensor, batch: Mapping[str, Tensor], divergence: str, tail: str, temperature: float
) -> None:
    if divergence not in DIVERGENCES:
        raise ValueError(f"divergence is {divergence!r}, not one of {', '.join(DIVERGENCES)}")
    if tail not in _TAILS:
        raise ValueError(f"tail is {tail!r}, not one of {', '.join(_TAILS)}")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature is {temperature}, and must be above 0")
    if not isinstance(logits, Tensor):
        raise TypeError(f"logits is a {type(logits).__name__}; pass the model's output's .logits")
    if logits.ndim != 3 or logits.shape[:2] != batch["input_ids"].shape:
        raise ValueError(
            f"logits have the shape {list(logits.shape)} for input_ids of "
            f"{list(batch['input_ids'].shape)}; pass those of every token, not shifted"
        )


def _tempering(batch: Mapping[str, Tensor], temperature: float) -> dict[str, Tensor]:
    """What gives the tail's mass at the temperature, as [rows, targets, 1]."""
    rows, targets = batch["position"].shape
    stored = batch.get("kd_temperatures", torch.empty(rows, 0))
    matches = (stored - temperature).abs() <= 1e-6 * temperature
    if not matches.any(1).all():
        listed = ",".join(f"{value:g}" for value in stored[0].tolist())
        has = f"log_normalizer only for {listed}" if listed else "no log_normalizer"
        raise ValueError(
            f"the tail's mass at temperature {temperature:g} is not known: the batch has "
            f"{has}; add {temperature:g} to the job's --kd-temperatures, or use tail='renormalize'"
        )
    column = matches.int().argmax(1)[:, None, None].expand(rows, targets, 1)
    return {
        "log_normalizer": batch["log_normalizer"].gather(2, column),
        "vocab_size": batch["vocab_size"].float()[:, None, None].expand(rows, targets, 1),
    }


def _chunks(logits: Tensor, count: int) -> Iterator[slice]:
    step = max(_CHUNK_ELEMENTS // logits.shape[2], 1)
    return (slice(first, first + step) for first in range(0, count, step))


class _SumOverChunks(torch.autograd.Function):
    """Sums a function of logits[row, source], which are distinct, a chunk at a time.

    The backward pass computes each chunk again, so nothing of the vocabulary's width is kept but
    the logits and their gradient. Autograd's own indexing would make a whole gradient per chunk.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        row: Tensor,
        source: Tensor,
        chunk_sum: Callable[[Tensor, slice], Tensor],
    ) -> Tensor:
        ctx.save_for_backward(logits, row, source)
        ctx.chunk_sum = chunk_sum
        total = logits.new_zeros((), dtype=torch.promote_types(logits.dtype, torch.float32))
        for chunk in _chunks(logits, len(row)):
            total += chunk_sum(logits[row[chunk], source[chunk]], chunk)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        logits, row, source = ctx.saved_tensors
        gradient = torch.zeros_like(logits)
        for chunk in _chunks(logits, len(row)):
            own = logits[row[chunk], source[chunk]].requires_grad_()
            with torch.enable_grad():
                total = ctx.chunk_sum(own, chunk)
            gradient[row[chunk], source[chunk]] = torch.autograd.grad(total, own, upstream)[0]
        return gradient, None, None, None
