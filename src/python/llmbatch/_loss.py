"""kd_loss: the divergence of a student from the stored teacher."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._objective import Batch, DivergenceName, Objective, Reduction, TailName

# How many logits are in float32 at once.
_CHUNK_ELEMENTS = 1 << 24


def kd_loss(
    logits: Tensor,
    batch: Batch,
    *,
    divergence: DivergenceName = "forward",
    beta: float | None = None,
    tail: TailName = "bucket",
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    target_count: int | Tensor | None = None,
) -> Tensor:
    """The mean divergence per target, in nats.

    Args:
        logits: The student's for `batch["input_ids"]`, [rows, tokens, vocabulary], not shifted.
        batch: From `collate` or `collate_packed`, on any device. A target whose entry in `labels`
            is -100 does not count. Its query ids, if any, are entries like the teacher's best.
        divergence: KL(teacher || student), KL(student || teacher), or Jensen-Shannon's.
        beta: For "jsd", the teacher's share of the mixture; 0.5 by default. As in TRL, 0 gives the
            forward KL and 1 the reverse.
        tail: What becomes of the tokens that are not stored. They are one outcome; or both sides
            are renormalised over the stored entries; or the job's `--draws` estimate their part
            without bias. With `--logprobs all` there is no tail, and the loss is exact. "sampled"
            takes no entries, and estimates the reverse KL from tokens that the student drew.
        temperature: Softens both sides. The loss is not multiplied by its square.
        reduction: "none" gives [rows, tokens], aligned as `labels` is and 0 where nothing counts.
        target_count: What a mean divides by, in place of the number of targets that count.
    """
    if not isinstance(logits, Tensor):
        raise TypeError(f"logits is a {type(logits).__name__}; pass the model's output's .logits")
    check_every_token("logits", logits, batch)
    objective = Objective(batch, divergence, beta, tail, temperature, reduction, target_count)
    return objective.reduce(_FromLogits.apply(logits, objective))  # type: ignore[no-untyped-call]


def check_every_token(name: str, outputs: Tensor, batch: Batch) -> None:
    if outputs.ndim != 3 or outputs.shape[:2] != batch["input_ids"].shape:
        raise ValueError(
            f"{name} have the shape {list(outputs.shape)} for input_ids of "
            f"{list(batch['input_ids'].shape)}; pass those of every token, not shifted"
        )


def chunks(targets: int, vocab_size: int, chunk_size: int | None = None) -> Iterator[slice]:
    step = chunk_size or max(_CHUNK_ELEMENTS // vocab_size, 1)
    return (slice(first, first + step) for first in range(0, targets, step))


class _FromLogits(torch.autograd.Function):
    """The divergence at each target, a chunk at a time.

    The backward pass computes each chunk again, so nothing of the vocabulary's width is kept but
    the logits and their gradient. Autograd's own indexing would make a whole gradient per chunk.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, objective: Objective) -> Tensor:
        row, source = objective.sources(logits.device)
        ctx.save_for_backward(logits, row, source)
        ctx.objective = objective
        result = logits.new_empty(len(row), dtype=torch.promote_types(logits.dtype, torch.float32))
        for chunk in chunks(len(row), logits.shape[2]):
            result[chunk] = objective.divergences(logits[row[chunk], source[chunk]], chunk)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        logits, row, source = ctx.saved_tensors
        gradient = torch.zeros_like(logits)
        for chunk in chunks(len(row), logits.shape[2]):
            places = (row[chunk], source[chunk])
            own = logits[places].requires_grad_()
            with torch.enable_grad():
                divergences = ctx.objective.divergences(own, chunk)
            gradient[places] = torch.autograd.grad(divergences, own, upstream[chunk])[0]
        return gradient, None
