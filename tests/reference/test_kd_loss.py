"""The collators and the losses, against torch's kl_div on whole distributions."""

import math
import weakref

import numpy as np
import pytest
import torch
from torch.nn.functional import kl_div, linear
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening

from llmbatch import Dataset, _loss, collate, collate_packed, kd_linear_loss, kd_loss
from support import harness

DIVERGENCES = ["forward", "reverse", "jsd"]
TAILS = ["bucket", "renormalize", "draws"]
TEMPERATURES = [1, 0.7, 2]
VOCAB = 958
RECORDS = [
    {"text": "The river ran past the old mill, and the miller sang."},
    {"prompt": "Once upon a time", "completion": " there was a small red boat."},
    {"prompt": "Tell me a story.", "max_tokens": 12, "n": 2},
    {"text": "Two words"},
]
EXTRAS = ["--kd-temperatures", "0.7,2", "--draws", 16]
MANY_DRAWS = ["--kd-temperatures", "0.7,2", "--draws", 1024]
EXACT = ["--store", "float32"]
JOBS = {
    "dense": ["--logprobs", "all", *EXACT],
    "top": ["--logprobs", 8, *EXACT, *EXTRAS],
    "mass": ["--logprobs", 32, "--mass", 0.8, *EXACT, *EXTRAS],
    "whole": ["--logprobs", VOCAB, *EXACT, *EXTRAS],
    "half": ["--logprobs", 64, *EXTRAS],
    "plain": ["--logprobs", 8],
    "one": ["--logprobs", 1],
    "many draws": ["--logprobs", 2, *EXACT, *MANY_DRAWS],
    "many draws, mass": ["--logprobs", 8, "--mass", 0.3, *MANY_DRAWS],
}


@pytest.fixture(scope="module")
def rows_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    records = harness.write_jsonl(folder / "records.jsonl", RECORDS)

    def rows(name):
        if not (folder / name).exists():
            where = ["--device", "cpu", "--threads", 1, "-o", folder / name]
            harness.llmbatch("--model", harness.TEACHER, *where, *JOBS[name], records)
        return list(Dataset(folder / name))

    return rows


@pytest.fixture(scope="module")
def batch_of(rows_of):
    return lambda name: collate(rows_of(name))


@pytest.fixture(scope="module")
def teacher_logits(batch_of):
    model = AutoModelForCausalLM.from_pretrained(harness.TEACHER, dtype=torch.float32)
    batch = batch_of("dense")
    with torch.no_grad():
        return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits


@pytest.fixture
def logits(teacher_logits):
    """Of a student that has learnt something."""
    noise = torch.randn(teacher_logits.shape, generator=torch.Generator().manual_seed(0))
    return (0.8 * teacher_logits + noise).requires_grad_()


def divergence_of(teacher, student, name):
    def kl(p, q):
        return kl_div(q.log(), p.log(), reduction="sum", log_target=True)

    if name == "jsd":
        mixture = (teacher + student) / 2
        return (kl(teacher, mixture) + kl(student, mixture)) / 2
    return kl(teacher, student) if name == "forward" else kl(student, teacher)


def expected_loss(dense, logits, divergence, temperature=1, entries=None, bucket=True):
    """Target by target, in float64. Of `entries` it takes only which tokens were stored."""
    losses = []
    for r, row in enumerate(dense):
        for t, position in enumerate(row["position"]):
            teacher = (torch.tensor(row["logprobs"][t]).double() / temperature).softmax(0)
            student = (logits[r, position - 1].double() / temperature).softmax(0)
            ids = range(VOCAB) if entries is None else entries[r]["top_ids"][t].tolist()
            ids = [token for token in ids if 0 <= token < len(student)]
            p, q = teacher[ids], student[ids]
            if entries is not None and bucket:
                p, q = (torch.cat([x, 1 - x.sum(0, True)]) for x in (p, q))
            losses.append(divergence_of(p / p.sum(), q / q.sum(), divergence))
    return torch.stack(losses).mean()


def assert_same_loss(loss, expected, logits):
    torch.testing.assert_close(loss.double(), expected, rtol=1e-4, atol=1e-6)
    gradients = (torch.autograd.grad(3 * value, logits)[0] for value in (loss, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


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


def with_queries(rows, dense, logits, count=12):
    """At the student's best ids, of which some are entries, one stands twice and one is absent."""
    for row, whole, own in zip(rows, dense, logits, strict=True):
        ids = own[torch.tensor(row["position"]) - 1].topk(count).indices.numpy()
        ids[:, 3], ids[:, 5] = ids[:, -1], -1
        logprobs = np.where(ids < 0, -np.inf, np.take_along_axis(whole["logprobs"], ids, 1))
        yield row | {"query_ids": ids, "query_logprobs": logprobs.astype(row["top_logprobs"].dtype)}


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


def test_a_larger_student_pays_for_its_own_tokens(rows_of, batch_of, logits):
    student = torch.nn.functional.pad(logits, (0, 50), value=3)
    lost = -student.log_softmax(2)[..., :VOCAB].logsumexp(2)[:, :-1]
    lost = lost[batch_of("dense")["labels"][:, 1:] != -100].mean()
    expected = expected_loss(rows_of("dense"), logits, "forward") + lost
    assert lost > 0.01
    for job in "dense", "whole":
        assert kd_loss(student, batch_of(job)).item() == pytest.approx(expected.item(), rel=1e-4)


def test_a_tail_that_rounding_swamps_keeps_its_size():
    """At temperature 0.5 it holds 1e-7, and float16 leaves the entries' sum off by far more."""
    teacher = torch.tensor([0.52, 0.479, *[0.001 / 18] * 18], dtype=torch.float64).log()
    row = {
        "input_ids": np.zeros(2, "i4"),
        "position": np.ones(1, "i4"),
        "top_ids": np.array([[0, 1]], "i4"),
        "top_logprobs": teacher[None, :2].numpy().astype("f2"),
        "tail_logprob": np.log([0.001], dtype="f4"),
        "log_normalizer": (teacher / 0.5).logsumexp(0).reshape(1, 1).float().numpy(),
        "kd_temperatures": np.array([0.5], "f4"),
        "vocab_size": 20,
    }
    logits = torch.zeros(1, 2, 20)
    loss = kd_loss(logits, collate([row]), divergence="reverse", temperature=0.5)
    p = (teacher / 0.5).softmax(0)
    q = torch.tensor([0.05, 0.05, 0.9], dtype=torch.float64)
    expected = divergence_of(torch.cat([p[:2], p[2:].sum(0, True)]), q, "reverse")
    assert abs(loss - expected) < math.log(20)


def test_an_outside_count_makes_parts_add_up_to_the_whole(rows_of, logits):
    rows = rows_of("top")
    count = sum(len(row["position"]) for row in rows)
    for given in count, torch.tensor(count), torch.tensor([count]):
        parts = [
            kd_loss(logits[r : r + 1, : len(row["input_ids"])], collate([row]), target_count=given)
            for r, row in enumerate(rows)
        ]
        assert_same_loss(sum(parts), kd_loss(logits, collate(rows)).double(), logits)


def test_rows_of_different_widths_share_a_batch(rows_of, logits):
    rows = rows_of("top")[:2] + rows_of("mass")[2:]
    expected = expected_loss(rows_of("dense"), logits, "forward", entries=rows)
    assert_same_loss(kd_loss(logits, collate(rows)), expected, logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_logits_are_computed_in_float32(batch_of, logits, dtype):
    half = logits.detach().to(dtype).requires_grad_()
    single = half.detach().float().requires_grad_()
    with torch.autocast("cpu", dtype):
        loss = kd_loss(half, batch_of("half"), tail="draws")
    expected = kd_loss(single, batch_of("half"), tail="draws")
    (1024 * (loss + expected)).backward()
    assert loss.dtype == torch.float32
    assert loss == expected
    assert torch.equal(half.grad, single.grad.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("job", ["dense", "mass", "whole"])
def test_gradients_are_finite(batch_of, logits, job, divergence, dtype):
    batch, masked = batch_of(job), logits.detach().clone()
    masked[..., 1::3] = -math.inf
    if job == "dense":
        batch["logprobs"][..., ::2] = -math.inf
    larger = torch.nn.functional.pad(masked, (0, 9))
    for student in masked, larger, masked[..., :2], 300 * logits.detach():
        for tail in TAILS:
            for temperature in TEMPERATURES:
                given = student.to(dtype).requires_grad_()
                loss = kd_loss(
                    given, batch, divergence=divergence, tail=tail, temperature=temperature
                )
                assert loss.isfinite()
                assert torch.autograd.grad(loss, given)[0].isfinite().all()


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


class Allocations(TorchDispatchMode):
    """The most bytes that the operations' results hold at once."""

    def __init__(self, *existing):
        super().__init__()
        self.sizes, self.peak = {given.untyped_storage().data_ptr(): 0 for given in existing}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if storage.data_ptr() not in self.sizes:
                self.sizes[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, storage.data_ptr())
                self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def test_chunks_change_nothing_and_bound_the_memory(batch_of, logits, monkeypatch):
    batch, wide = batch_of("top"), torch.nn.functional.pad(logits, (0, 9000))
    expected = kd_loss(wide, batch, tail="draws")
    monkeypatch.setattr(_loss, "_CHUNK_ELEMENTS", 2 * wide.shape[2])
    assert_same_loss(kd_loss(wide, batch, tail="draws"), expected.double(), wide)
    half = wide.detach().bfloat16().requires_grad_()
    with Allocations(half) as allocations:
        torch.autograd.grad(kd_loss(half, batch, tail="draws"), half)
    assert (
        half.nbytes
        <= allocations.peak
        < half.nbytes + 8 * 4 * _loss._CHUNK_ELEMENTS
        < 2 * half.nbytes
    )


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


def test_renormalizing_is_exact_at_any_temperature(rows_of, batch_of, logits):
    loss = kd_loss(logits, batch_of("top"), tail="renormalize", temperature=3)
    expected = expected_loss(rows_of("dense"), logits, "forward", 3, rows_of("top"), bucket=False)
    assert_same_loss(loss, expected, logits)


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
