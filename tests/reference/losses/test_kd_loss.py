"""kd_loss with each divergence and tail, against whole distributions."""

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
    divergence_of,
    expected_loss,
)


@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize("divergence", DIVERGENCES)
class TestAgainstWholeDistributions:
    def test_dense(self, rows_of, batch_of, logits, divergence, temperature):
        loss = kd_loss(logits, batch_of("dense"), divergence=divergence, temperature=temperature)
        expected = expected_loss(rows_of("dense"), logits, divergence, temperature)
        assert_same_loss(loss, expected, logits)

    @pytest.mark.parametrize("tail", TAILS)
    def test_empty_tail(self, rows_of, batch_of, logits, divergence, temperature, tail):
        options = {"divergence": divergence, "temperature": temperature, "tail": tail}
        expected = expected_loss(rows_of("dense"), logits, divergence, temperature)
        assert_same_loss(kd_loss(logits, batch_of("whole"), **options), expected, logits)

    @pytest.mark.parametrize("job", ["top", "mass"])
    @pytest.mark.parametrize("tail", ["bucket", "renormalize"])
    @pytest.mark.parametrize("vocab", [VOCAB, 600, 1024])
    def test_entries(self, rows_of, batch_of, logits, divergence, temperature, job, tail, vocab):
        student = torch.nn.functional.pad(logits, (0, vocab - VOCAB))
        options = {"divergence": divergence, "temperature": temperature}
        loss = kd_loss(student, batch_of(job), tail=tail, **options)
        entries = {"entries": rows_of(job), "bucket": tail == "bucket"}
        assert_same_loss(
            loss, expected_loss(rows_of("dense"), student, **options, **entries), student
        )

    @pytest.mark.parametrize("job", ["dense", "whole"])
    def test_smaller_student(self, rows_of, batch_of, logits, divergence, temperature, job):
        student, options = logits[..., :600], {"divergence": divergence, "temperature": temperature}
        expected = expected_loss(rows_of("dense"), student, **options)
        assert_same_loss(kd_loss(student, batch_of(job), **options), expected, student)

    def test_draws_have_no_bias(self, rows_of, logits, divergence, temperature):
        """With each token as the one draw in turn, weighted by its chance, the loss is exact."""
        row, dense = rows_of("top")[0], rows_of("dense")[0]
        first = {name: row[name][:1] for name in ("position", "tail_logprob", "log_normalizer")}
        first |= {name: row[name][:1] for name in ("top_ids", "top_logprobs")}
        fixed = {name: row[name] for name in ("vocab_size", "kd_temperatures")}
        fixed |= first | {"input_ids": row["input_ids"][:2]}
        chances = dense["logprobs"][0]
        batch = collate(
            [
                fixed | {"draw_ids": np.array([[token]]), "draw_logprobs": np.array([[chance]])}
                for token, chance in enumerate(chances)
            ]
        )
        student = logits[:1, :2].double()
        options = {"divergence": divergence, "temperature": temperature}
        expected = expected_loss([dense | first], student, **options)
        copies = student.detach().expand(VOCAB, -1, -1).clone().requires_grad_()
        kd_loss(copies, batch, tail="draws", target_count=1, **options).backward()
        mean = torch.tensor(chances).double().exp() @ copies.grad[:, 0]
        wanted = torch.autograd.grad(expected, student)[0][0, 0]
        torch.testing.assert_close(mean, wanted, rtol=1e-3, atol=1e-5)

    @pytest.mark.parametrize("vocab", [VOCAB, 600])
    def test_draws_in_exact_proportion(self, rows_of, logits, divergence, temperature, vocab):
        """The teacher is rounded to counts, and each token is drawn as often as its count."""
        row = rows_of("dense")[0]
        counts = np.ceil(4000 * np.exp(row["logprobs"][2])).astype(int)
        logprobs, best = np.log(counts / counts.sum()), np.argsort(-counts)[:8]
        draws = np.repeat(np.arange(VOCAB), counts)
        target = {
            "position": row["position"][2],
            "top_ids": np.append(best, -1),
            "top_logprobs": np.append(logprobs[best], -np.inf),
            "tail_logprob": np.logaddexp.reduce(np.delete(logprobs, best)),
            "draw_ids": draws,
            "draw_logprobs": logprobs[draws],
            "log_normalizer": [np.logaddexp.reduce(logprobs / temperature)],
        }
        stored = {name: np.array([values]) for name, values in target.items()}
        stored |= {"input_ids": row["input_ids"], "vocab_size": VOCAB}
        batch = collate([stored | {"kd_temperatures": np.array([temperature], "f4")}])
        student = logits[:1, : len(row["input_ids"]), :vocab]
        loss = kd_loss(student, batch, divergence=divergence, tail="draws", temperature=temperature)

        p = torch.tensor(logprobs / temperature).softmax(0)[:vocab]
        in_tail = ~np.isin(np.arange(vocab), best)
        p[in_tail] *= (1 - p[~in_tail].sum()) / p[in_tail].sum()
        q = (student[0, target["position"] - 1].double() / temperature).softmax(0)
        assert_same_loss(loss, divergence_of(p, q, divergence), student)

    @pytest.mark.parametrize("tail", TAILS)
    def test_own_student(self, batch_of, teacher_logits, divergence, temperature, tail):
        options = {"divergence": divergence, "temperature": temperature, "tail": tail}
        for job, rounding in ("top", 1e-5), ("mass", 1e-5), ("half", 1e-3):
            assert abs(kd_loss(teacher_logits, batch_of(job), **options)) < rounding
            for shift in -1, 1:
                assert kd_loss(teacher_logits.roll(shift, 1), batch_of(job), **options) > 0.05


@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("job", ["many draws", "many draws, mass"])
def test_the_jobs_draws_find_what_the_bucket_hides(
    rows_of, batch_of, logits, job, divergence, temperature
):
    options = {"divergence": divergence, "temperature": temperature}
    expected = expected_loss(rows_of("dense"), logits, **options)
    bucket, draws = (kd_loss(logits, batch_of(job), tail=t, **options) for t in TAILS[::2])
    assert abs(draws - expected) < 0.25 * (expected - bucket)


@pytest.mark.parametrize("divergence", ["reverse", "jsd"])
def test_few_draws_do_not_reward_a_wrong_student(batch_of, teacher_logits, divergence):
    wrong, options = teacher_logits.roll(1, 1), {"divergence": divergence, "temperature": 0.7}
    bucket, draws = (kd_loss(wrong, batch_of("top"), tail=t, **options) for t in TAILS[::2])
    assert draws > bucket > 0


def test_a_larger_student_pays_for_its_own_tokens(rows_of, batch_of, logits):
    student = torch.nn.functional.pad(logits, (0, 50), value=3)
    lost = -student.log_softmax(2)[..., :VOCAB].logsumexp(2)[:, :-1]
    lost = lost[batch_of("dense")["labels"][:, 1:] != -100].mean()
    expected = expected_loss(rows_of("dense"), logits, "forward") + lost
    assert lost > 0.01
    for job in "dense", "whole":
        assert kd_loss(student, batch_of(job)).item() == pytest.approx(expected.item(), rel=1e-4)


def test_renormalizing_is_exact_at_any_temperature(rows_of, batch_of, logits):
    loss = kd_loss(logits, batch_of("top"), tail="renormalize", temperature=3)
    expected = expected_loss(rows_of("dense"), logits, "forward", 3, rows_of("top"), bucket=False)
    assert_same_loss(loss, expected, logits)
