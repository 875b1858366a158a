"""kd_linear_loss, against kd_loss of the head's whole logits."""

import pytest
import torch
from torch.nn.functional import linear
from transformers import AutoConfig, AutoModelForCausalLM

from llmbatch import collate, collate_packed, kd_linear_loss, kd_loss
from loss_oracle import DIVERGENCES, TAILS, VOCAB, Allocations, with_queries


def random_head(batch, dtype=torch.float32, vocab=VOCAB):
    """Hidden states, a weight and a bias."""
    torch.manual_seed(0)
    shapes = (*batch["input_ids"].shape, 8), (vocab, 8), (vocab,)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def assert_same_through_head(values, expected, inputs, tolerance):
    """Each gradient's error is measured against its own length."""
    torch.testing.assert_close(values, expected, rtol=tolerance, atol=1e-5)
    weights = 64 * (1 + torch.rand(values.shape))
    gradients = (torch.autograd.grad(own, inputs, weights) for own in (values, expected))
    for found, wanted in zip(*gradients, strict=True):
        assert (found - wanted).float().norm() < tolerance * wanted.float().norm()


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize(("job", "tail"), [("dense", "bucket"), *(("mass", t) for t in TAILS)])
@pytest.mark.parametrize(
    ("collator", "vocab", "options"),
    [
        (collate, VOCAB, {}),
        (collate, 600, {"temperature": 2, "reduction": "none"}),
        (collate_packed, 1024, {"temperature": 0.7, "target_count": 100}),
        (collate_packed, VOCAB, {"reduction": "sum"}),
    ],
)
def test_linear_loss_equals_kd_loss(rows_of, job, tail, divergence, collator, vocab, options):
    batch = collator(rows_of(job))
    batch["labels"][:, ::3] = -100
    hidden, weight, bias = inputs = random_head(batch, vocab=vocab)
    options = options | {"tail": tail, "divergence": divergence}
    values = kd_linear_loss(hidden, weight, batch, bias=bias, chunk_size=7, **options)
    assert_same_through_head(values, kd_loss(linear(*inputs), batch, **options), inputs, 1e-4)


@pytest.mark.parametrize(
    "options", [{"divergence": "jsd", "beta": 0.2}, {"divergence": "reverse", "tail": "sampled"}]
)
def test_on_policy_losses_through_the_head_and_packed(rows_of, logits, options):
    rows = list(with_queries(rows_of("top"), rows_of("dense"), logits))
    batch = collate(rows)
    hidden, weight, bias = inputs = random_head(batch)
    packed = hidden[batch["attention_mask"] == 1][None]
    loss = kd_linear_loss(packed, weight, collate_packed(rows), bias=bias, chunk_size=7, **options)
    assert_same_through_head(loss, kd_loss(linear(*inputs), batch, **options), inputs, 1e-4)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_linear_loss_in_16_bits(rows_of, dtype, autocast):
    """With so many chunks, a sum in 16 bits would be off by more than one rounding."""
    batch = collate(rows_of("half") * 4)
    hidden, weight, bias = inputs = random_head(batch, torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        loss = kd_linear_loss(hidden, weight, batch, bias=bias, chunk_size=1)
        expected = kd_loss(linear(*inputs), batch)
    assert_same_through_head(loss, expected, inputs, torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8}, {"logit_softcap": 2.0}),
        ("cohere", {"logit_scale": 0.25}, {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 8.0}, {"logit_scale": 1 / 8}),
        ("phi", {}, {}),
    ],
)
def test_linear_loss_of_real_heads(batch_of, family, settings, options):
    """The first two share their weight with the embedding, and Phi's has a bias."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    config = AutoConfig.for_model(family, vocab_size=VOCAB, eos_token_id=1, **sizes, **settings)
    torch.manual_seed(0)
    model, batch = AutoModelForCausalLM.from_config(config), batch_of("top")
    inputs, head = (batch["input_ids"], batch["attention_mask"]), model.lm_head
    hidden = model(*inputs, output_hidden_states=True, logits_to_keep=1).hidden_states[-1]
    loss = kd_linear_loss(hidden, head.weight, batch, bias=head.bias, **options)
    watched = [model.get_input_embeddings().weight, *head.parameters()]
    assert_same_through_head(loss, kd_loss(model(*inputs).logits, batch), watched, 1e-4)


def test_linear_loss_holds_a_chunk_however_many_tokens_there_are(rows_of):
    def peak(copies, is_frozen=False):
        batch = collate(rows_of("top") * copies)
        hidden, weight, _ = random_head(batch, vocab=10_000)
        weight.requires_grad_(not is_frozen)
        with Allocations(hidden, weight) as allocations:
            kd_linear_loss(hidden, weight, batch, chunk_size=8).backward()
        return allocations.peak

    assert peak(1, is_frozen=True) < peak(1) < 10 * 8 * 10_000 * 4
    assert peak(4) < 1.05 * peak(1)


def test_linear_loss_with_every_target_masked(batch_of):
    batch = batch_of("top")
    batch["labels"][:] = -100
    hidden, weight, bias = inputs = random_head(batch)
    loss = kd_linear_loss(hidden, weight, batch, bias=bias)
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, inputs))


def test_refused_heads(batch_of):
    batch = batch_of("plain")
    hidden, weight, bias = random_head(batch)
    for wrong, message in [
        ({"hidden": hidden[:, 1:]}, "not shifted"),
        ({"hidden": (hidden,)}, "the last hidden state"),
        ({"weight": weight.T}, r"as \[vocabulary, width\]"),
        ({"weight": torch.nn.Linear(8, VOCAB)}, "the head's .weight"),
        ({"weight": weight.to(torch.int8)}, "quantised"),
        ({"bias": bias[:1]}, "for 958 logits"),
        ({"logit_softcap": 0}, "must be above 0"),
        ({"chunk_size": 0}, "at least 1"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            kd_linear_loss(**{"hidden": hidden, "weight": weight, "batch": batch} | wrong)
