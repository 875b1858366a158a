"""Which targets kd_loss counts, how it reduces them, and what it refuses."""

import numpy as np
import pytest
import torch
from torch.nn.functional import kl_div

from llmbatch import collate, kd_loss
from loss_oracle import VOCAB, assert_same_loss, expected_loss


def test_an_outside_count_makes_parts_add_up_to_the_whole(rows_of, logits):
    rows = rows_of("top")
    count = sum(len(row["position"]) for row in rows)
    for given in count, torch.tensor(count), torch.tensor([count]):
        parts = [
            kd_loss(logits[r : r + 1, : len(row["input_ids"])], collate([row]), target_count=given)
            for r, row in enumerate(rows)
        ]
        assert_same_loss(sum(parts), kd_loss(logits, collate(rows)).double(), logits)


@pytest.mark.parametrize("count", [None, 0, 5])
@pytest.mark.parametrize("job", ["dense", "top"])
def test_a_batch_without_targets_gives_zero(rows_of, job, count):
    row = rows_of(job)[0]
    arrays = [name for name, values in row.items() if np.shape(values)[:1] == row["position"].shape]
    batch = collate([row | {name: row[name][:0] for name in arrays}])
    logits = torch.randn(1, len(row["input_ids"]), VOCAB, requires_grad=True)
    loss = kd_loss(logits, batch, temperature=2, target_count=count)
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


def test_per_token_values_stand_where_their_labels_do(rows_of, batch_of, logits):
    batch = batch_of("dense")
    values = kd_loss(logits, batch, reduction="none")
    expected = torch.zeros(batch["labels"].shape)
    for r, row in enumerate(rows_of("dense")):
        at = torch.tensor(row["position"]).long()
        student, teacher = logits[r, at - 1].log_softmax(1), torch.tensor(row["logprobs"])
        expected[r, at] = kl_div(student, teacher, reduction="none", log_target=True).sum(1)
    torch.testing.assert_close(values, expected, rtol=1e-4, atol=1e-5)
    assert kd_loss(logits, batch, reduction="sum").item() == pytest.approx(values.sum().item())
    weights = torch.rand(values.shape)
    assert_same_loss((weights * values).mean(), (weights * expected).mean().double(), logits)


def test_labels_mask_targets(rows_of, batch_of, logits):
    dense = rows_of("dense")
    odd = [
        row | {name: row[name][row["position"] % 2 == 1] for name in ("position", "logprobs")}
        for row in dense
    ]
    in_batch = batch_of("whole")
    in_batch["labels"][:, ::2] = -100
    masks = (
        np.where(np.arange(len(row["input_ids"])) % 2, row["input_ids"], -100) for row in dense
    )
    in_rows = collate([row | {"labels": next(masks)} for row in rows_of("whole")])
    assert torch.equal(in_rows["labels"], in_batch["labels"])
    assert_same_loss(kd_loss(logits, in_batch), expected_loss(odd, logits, "forward"), logits)


def test_labels_that_are_no_mask_leave_every_target(rows_of, batch_of, logits):
    batch = batch_of("top")
    expected, labels = kd_loss(logits, batch), batch.pop("labels")
    assert kd_loss(logits, batch) == expected
    assert kd_loss(logits, batch | {"labels": batch["input_ids"]}) == expected
    for shifted in labels.roll(-1, 1), labels[:, 1:]:
        with pytest.warns(UserWarning, match="do not line up"):
            assert kd_loss(logits, batch | {"labels": shifted}) == expected
    with pytest.warns(UserWarning, match="do not line up"):
        batch = collate([row | {"labels": np.roll(row["input_ids"], -1)} for row in rows_of("top")])
    assert torch.equal(batch["labels"], labels)


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        ("plain", {"temperature": 2}, "no log_normalizer; add 2 to the job's --kd-temperatures"),
        ("top", {"temperature": 3}, "only for 0.7,2; .* tail='renormalize'"),
        ("top", {"temperature": 3, "tail": "draws"}, "temperature 3 is not known"),
        ("plain", {"tail": "draws"}, "run the job with --draws"),
        ("one", {"tail": "renormalize"}, "would give 0 for any student"),
        ("plain", {"temperature": 0}, "must be above 0"),
        ("plain", {"reduction": "max"}, "not one of mean, sum, none"),
        ("plain", {"reduction": "none", "target_count": 3}, "target_count divides a mean"),
        ("plain", {"tail": "drop"}, "not one of bucket, renormalize, draws"),
        ("plain", {"beta": 0.5}, "beta is for divergence='jsd'"),
        ("plain", {"divergence": "jsd", "beta": 2}, "must be from 0 to 1"),
        ("plain", {"tail": "sampled"}, "only divergence='reverse'"),
        ("top", {"tail": "sampled", "divergence": "reverse", "temperature": 2}, "at temperature 1"),
        ("plain", {"divergence": "kl"}, "not one of forward, reverse, jsd"),
    ],
)
def test_refused_options(batch_of, logits, job, options, message):
    with pytest.raises(ValueError, match=message):
        kd_loss(logits, batch_of(job), **options)
