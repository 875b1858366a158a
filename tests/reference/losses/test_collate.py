"""collate and collate_packed, against what Transformers makes and takes."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from llmbatch import collate, collate_packed, kd_loss
from loss_oracle import assert_same_loss, expected_loss
from support import harness


def test_collate_pads_on_the_right_and_labels_the_targets(rows_of):
    rows = rows_of("mass")
    batch = collate(rows)
    assert any((row["top_ids"] < 0).any() for row in rows)
    assert {len(values) for values in batch.values()} == {len(rows)}
    for r, row in enumerate(rows):
        tokens, targets = len(row["input_ids"]), len(row["position"])
        assert batch["input_ids"][r, :tokens].tolist() == row["input_ids"].tolist()
        assert batch["attention_mask"][r].nonzero().flatten().tolist() == list(range(tokens))
        labelled = (batch["labels"][r] != -100).nonzero().flatten()
        assert labelled.tolist() == row["position"].tolist()
        assert (batch["position"][r, targets:] == -1).all()
        np.testing.assert_array_equal(batch["top_ids"][r, :targets], row["top_ids"])
        assert batch["record"][r] == row["record"]


def test_labels_give_transformers_the_stored_logprobs(rows_of):
    rows = rows_of("plain")
    batch = collate(rows)
    model = AutoModelForCausalLM.from_pretrained(harness.TEACHER, dtype=torch.float32)
    loss = model(**{name: batch[name] for name in ("input_ids", "attention_mask", "labels")}).loss
    stored = np.concatenate([row["logprob"] for row in rows])
    assert loss.item() == pytest.approx(-stored.mean(), abs=1e-4)


def test_rows_of_different_widths_share_a_batch(rows_of, logits):
    rows = rows_of("top")[:2] + rows_of("mass")[2:]
    expected = expected_loss(rows_of("dense"), logits, "forward", entries=rows)
    assert_same_loss(kd_loss(logits, collate(rows)), expected, logits)


def test_refused_logits_and_rows(rows_of, batch_of, logits):
    with pytest.raises(ValueError, match="not shifted"):
        kd_loss(logits[:, :-1], batch_of("plain"))
    row = rows_of("plain")[0]
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        collate([{"input_ids": row["input_ids"]}])
    with pytest.raises(ValueError, match="target past its last token"):
        collate([row | {"input_ids": row["input_ids"][:3]}, row])
    with pytest.raises(ValueError, match="target at its first token"):
        collate([row | {"input_ids": row["input_ids"][1:], "position": row["position"] - 1}])
    with pytest.raises(ValueError, match="only some of the rows have draw_ids"):
        collate([row, rows_of("top")[0]])
    with pytest.raises(ValueError, match="has 2 labels for"):
        collate([row | {"labels": [5, 5]}])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_rows_train_as_padded_ones_do(rows_of, attention):
    rows = rows_of("top")[:2] + rows_of("mass")[2:]
    padded, packed = collate(rows), collate_packed(rows)
    model = AutoModelForCausalLM.from_pretrained(
        harness.TEACHER, dtype=torch.float32, attn_implementation=attention
    )
    model.model.norm.weight.data *= 0.7  # so that it has something to learn
    apart = model(padded["input_ids"], padded["attention_mask"]).logits
    joined = model(packed["input_ids"], position_ids=packed["position_ids"], use_cache=False).logits
    torch.testing.assert_close(joined[0], apart[padded["attention_mask"] == 1], rtol=0, atol=1e-3)
    options = {"tail": "draws", "temperature": 2}
    loss, expected = kd_loss(joined, packed, **options), kd_loss(apart, padded, **options)
    assert_same_loss(loss, expected.double(), model.model.norm.weight)


def test_packed_rows_are_marked_as_transformers_marks_them(rows_of):
    rows = rows_of("plain")
    flatten = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    features = [
        {name: collate([row])[name][0].tolist() for name in ("input_ids", "labels")} for row in rows
    ]
    packed = collate_packed(rows)
    for name, expected in flatten(features).items():
        torch.testing.assert_close(packed[name], expected, rtol=0, atol=0)
    assert "attention_mask" not in packed
    assert packed["record"].tolist() == [row["record"] for row in rows]


@pytest.mark.parametrize("collator", [collate, collate_packed])
def test_a_row_of_lists_may_have_no_targets(rows_of, collator):
    row = rows_of("plain")[0]
    empty = {name: [] if np.ndim(values) else values for name, values in row.items()}
    batch = collator([empty | {"input_ids": [7, 8]}, row])
    np.testing.assert_array_equal(batch["top_ids"][-1], row["top_ids"])
    assert (batch["labels"] != -100).sum() == len(row["position"])
