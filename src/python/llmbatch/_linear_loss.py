"""kd_linear_loss: kd_loss from hidden states and the head, without the whole of the logits."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from ._loss import check_every_token, chunks
from ._objective import Batch, DivergenceName, Objective, Reduction, TailName


def kd_linear_loss(
    hidden: Tensor,
    weight: Tensor,
    batch: Batch,
    *,
    bias: Tensor | None = None,
    logit_scale: float | None = None,
    logit_softcap: float | None = None,
    chunk_size: int | None = None,
    divergence: DivergenceName = "forward",
    beta: float | None = None,
    tail: TailName = "bucket",
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    target_count: int | Tensor | None = None,
) -> Tensor:
    """`kd_loss` of the head's logits, which exist only at targets and for one chunk at a time.

    The head multiplies in the type of its weight, or in autocast's. The arguments not named here
    are `kd_loss`'s.

    Args:
        hidden: What the head takes for `batch["input_ids"]`, [rows, tokens, width], not shifted.
        weight: The head's, [vocabulary, width].
        bias: The head's, [vocabulary].
        logit_scale: Multiplies the logits.
        logit_softcap: After that, the logits become `cap * tanh(logits / cap)`.
        chunk_size: Targets in a chunk. By default they have 16 million logits together.
    """
    _check_head(hidden, weight, bias)
    check_every_token("the hidden states", hidden, batch)
    for name, value in ("logit_scale", logit_scale), ("logit_softcap", logit_softcap):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}, and must be above 0 or None")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}, and must be at least 1")
    objective = Objective(batch, divergence, beta, tail, temperature, reduction, target_count)

    def measure(logits: Tensor, chunk: slice) -> Tensor:
        if logit_scale is not None:
            logits = logits * logit_scale
        if logit_softcap is not None:
            logits = (logits / logit_softcap).tanh() * logit_softcap
        return objective.divergences(logits, chunk)

    # An empty product shows what autocast would do. Casting here does it once for both passes.
    dtype = linear(weight[:0], weight[:0]).dtype
    divergences = _FromHidden.apply(  # type: ignore[no-untyped-call]
        hidden[objective.sources(hidden.device)].to(weight.device, dtype),
        weight.to(dtype),
        None if bias is None else bias.to(dtype),
        measure,
        chunk_size,
    )
    return objective.reduce(divergences)


def _check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if not isinstance(hidden, Tensor):
        raise TypeError(f"hidden is a {type(hidden).__name__}; pass the last hidden state")
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight is a {type(weight).__name__}; pass the head's .weight")
    if not weight.is_floating_point():
        raise TypeError(f"weight is of {weight.dtype}; a quantised head needs kd_loss")
    if weight.ndim != 2 or weight.shape[1:] != hidden.shape[-1:]:
        raise ValueError(
            f"weight has the shape {list(weight.shape)} for hidden states of "
            f"{list(hidden.shape)}; pass the whole head, as [vocabulary, width]"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has the shape {list(bias.shape)} for {len(weight):,} logits")


class _FromHidden(torch.autograd.Function):
    """The divergence at each target, from its hidden state. All tensors are of one type.

    The backward pass computes each chunk's logits again. Taking the gradient in the forward pass
    would save that GEMM, but it would know neither a weight for each token nor the loss scale
    that keeps float16 from underflowing.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        measure: Callable[[Tensor, slice], Tensor],
        chunk_size: int | None,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.measure, ctx.chunks = measure, list(chunks(len(hidden), len(weight), chunk_size))
        wide = torch.promote_types(weight.dtype, torch.float32)
        result = hidden.new_empty(len(hidden), dtype=wide)
        for chunk in ctx.chunks:
            result[chunk] = measure(linear(hidden[chunk], weight, bias), chunk)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        # A sum in 16 bits would lose the later chunks. Autograd rounds these once, at the end.
        wide = torch.promote_types(weight.dtype, torch.float32)
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=wide) if is_needed else None
            for tensor, is_needed in zip(
                (hidden, weight, bias), ctx.needs_input_grad[:3], strict=True
            )
        )
        with torch.autocast(weight.device.type, enabled=False):
            for chunk in ctx.chunks:
                logits = linear(hidden[chunk], weight, bias).requires_grad_()
                with torch.enable_grad():
                    divergences = ctx.measure(logits, chunk)
                (d_logits,) = torch.autograd.grad(divergences, logits, upstream[chunk])
                if d_hidden is not None:
                    d_hidden[chunk] = d_logits @ weight
                if d_weight is not None:
                    _add_product(d_weight, d_logits.T, hidden[chunk])
                if d_bias is not None:
                    d_bias += d_logits.sum(0, dtype=wide)
                del logits, d_logits  # before the next chunk's are made
        return d_hidden, d_weight, d_bias, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
