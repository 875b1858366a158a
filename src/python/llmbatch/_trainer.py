"""The collator and the loss function for TRL's SFTTrainer and Transformers' Trainer.

Both trainers give a loss function the batch's `labels` alone, and give the model all the rest. So
`labels` carries the teacher here, and the trainers count and score tokens by `shift_labels`.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from ._collate import NO_LABEL, Rows, collate, collate_packed
from ._loss import kd_loss

_PADDED_INPUTS = ("input_ids", "attention_mask")
_PACKED_INPUTS = (
    "input_ids",
    "position_ids",
    "seq_idx",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
)


def trainer_collate(rows: Rows, *, packed: bool = False) -> dict[str, Any]:
    """A `data_collator` for `trainer_loss`: the model's inputs, and the whole batch as `labels`."""
    batch = collate_packed(rows) if packed else collate(rows)
    inputs = {name: batch[name] for name in (_PACKED_INPUTS if packed else _PADDED_INPUTS)}
    return (
        inputs
        | {
            "use_cache": False,  # with a cache, Transformers lets packed rows attend to one another
            "shift_labels": pad(batch["labels"][:, 1:], (0, 1), value=NO_LABEL),
            "labels": {name: value for name, value in batch.items() if isinstance(value, Tensor)},
        }
    )


def trainer_loss(
    outputs: Any,
    labels: Mapping[str, Tensor],
    num_items_in_batch: int | Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`kd_loss` as a `compute_loss_func`. Bind its options with `functools.partial`."""
    if not isinstance(labels, Mapping):
        raise TypeError("trainer_loss needs data_collator=llmbatch.trainer_collate")
    if isinstance(num_items_in_batch, Tensor):
        # Without torchrun, Trainer repeats the count for each GPU that it sees.
        num_items_in_batch = num_items_in_batch.flatten()[0]
    return kd_loss(outputs.logits, labels, target_count=num_items_in_batch, **options)
