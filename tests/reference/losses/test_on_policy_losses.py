"""What kd_loss has for a student's own tokens: JSD's beta, query ids and the sampled token."""

import numpy as np
import pytest
import torch

from llmbatch import collate, kd_loss
from loss_oracle import (
    DIVERGENCES,
    TAILS,
    TEMPERATURES,
    VOCAB,
    assert_same_loss,
    expected_loss,
    with_queries,
)


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("beta", [0, 0.1, 0.9, 1])
def test_beta_is_that_of_trl(batch_of, logits, teacher_logits, beta):
    from trl.experimental.gkd import GKDTrainer

    batch = batch_of("dense")
    shifted = logits[:, :-1], teacher_logits[:, :-1], batch["labels"][:, 1:]
    expected = GKDTrainer.generalized_jsd_loss(*shifted, beta=beta).double()
    assert_same_loss(kd_loss(logits, batch, divergence="jsd", beta=beta), expected, logits)
    options = {"divergence": "jsd", "beta": beta}
    bucket, draws = (kd_loss(logits, batch_of("many draws"), tail=t, **options) for t in TAILS[::2])
    assert abs(draws - expected) < 0.25 * (expected - bucket)


@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize(
    ("job", "tail"), [("top", "bucket"), ("mass", "bucket"), ("top", "renormalize")]
)
def test_query_ids_are_further_entries(rows_of, logits, job, tail, divergence, temperature):
    rows = list(with_queries(rows_of(job), rows_of("dense"), logits))
    entries = [
        {
            "top_ids": [
                np.union1d(*ids) for ids in zip(row["top_ids"], row["query_ids"], strict=True)
            ]
        }
        for row in rows
    ]
    options = {"divergence": divergence, "temperature": temperature}
    expected = expected_loss(
        rows_of("dense"), logits, **options, entries=entries, bucket=tail == "bucket"
    )
    assert_same_loss(kd_loss(logits, collate(rows), tail=tail, **options), expected, logits)


@pytest.mark.parametrize("job", ["plain", "whole"])
def test_queries_that_take_all_of_the_tail_leave_the_dense_loss(rows_of, logits, job):
    """In float16 the first job's queries add up to more than its tail, or to less."""
    batch = collate(list(with_queries(rows_of(job), rows_of("dense"), logits, VOCAB)))
    loss = kd_loss(logits, batch, divergence="reverse")
    expected = expected_loss(rows_of("dense"), logits, "reverse")
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_the_sampled_token_has_no_bias(rows_of, logits):
    """With each token as the student's draw in turn, weighted by its chance, the loss is exact."""
    dense = rows_of("dense")[0]
    first = {"position": dense["position"][:1]}
    batch = collate(
        [
            first
            | {"input_ids": np.array([dense["input_ids"][0], token]), "logprob": logprob[None]}
            for token, logprob in enumerate(dense["logprobs"][0])
        ]
    )
    copies = logits[:1, :2].expand(VOCAB, -1, -1)
    values = kd_loss(copies, batch, divergence="reverse", tail="sampled", reduction="none")
    mean = logits[0, 0].detach().softmax(0) @ values[:, 1]
    assert_same_loss(mean, expected_loss([dense | first], logits, "reverse"), logits)
