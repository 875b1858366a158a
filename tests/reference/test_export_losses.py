"""The teacher, loaded by Transformers, as its own student on each export, loaded by `datasets`.

Each reader below pairs logits with entries as that form's trainer does. tests/trainers runs the
trainers themselves.
"""

from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmbatch import Dataset, collate, collate_packed, kd_loss
from support.exports import export, teacher_job
from support.harness import TEACHER, read_rows

JOBS = {
    "top": ["--logprobs", 16],
    "mass": ["--logprobs", 16, "--mass", 0.99],
    "all": ["--logprobs", "all"],
}


@pytest.fixture(scope="module")
def student():
    return AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    return {name: teacher_job(folder / name, *options) for name, options in JOBS.items()}


def load(kind):
    files = sorted(str(path) for path in Path("exported").iterdir())
    reader = datasets.Dataset.from_parquet if kind == "parquet" else datasets.Dataset.from_json
    return reader(files, cache_dir="cache")


# Each gives the student's input, the indices of its logits that count, and their entries.
def distillkit(row):
    (at,) = torch.where(row["labels"] >= 0)
    assert torch.equal(row["labels"][at], row["input_ids"][at])
    return row["input_ids"], at, row["token_ids"][at], row["top_values"][at]


def nemo_aligner(row):
    assert torch.equal(row["labels"][:-1], row["tokens"][1:])
    (at,) = torch.where(row["loss_mask"] == 1)
    logprobs = row["topk_logits"] - row["log_sum_exp_logits"][:, None]
    return row["tokens"], at, row["topk_token_ids"][at], logprobs[at]


def axolotl(row):
    (at,) = torch.where(row["target_mask"].all(dim=1))
    assert torch.equal(torch.where(row["labels"] != -100)[0], at + 1)
    assert torch.equal(row["labels"][at + 1], row["input_ids"][at + 1])
    assert row["target_logprobs"].logsumexp(-1).abs().max() < 1e-5  # it does not normalise them
    return row["input_ids"], at, row["target_token_ids"][at], row["target_logprobs"][at]


READERS = {"distillkit": distillkit, "nemo-aligner": nemo_aligner, "axolotl": axolotl}


def mean_loss(student, rows, shift, temperature=1):
    """Forward KL, with both sides renormalised over the entries."""
    losses = []
    for tokens, at, ids, logprobs in rows:
        logits = student(tokens[None]).logits[0].roll(shift, 0)[at] / temperature
        ours = logits.gather(1, ids).log_softmax(1)
        theirs = logprobs.log_softmax(1)
        losses.append((theirs.exp() * (theirs - ours)).sum(1))
    return torch.cat(losses).mean().item()


def exported_rows(form, *arguments):
    export(form, *arguments)
    rows = load("json" if form == "nemo-aligner" else "parquet").with_format("torch")
    return [READERS[form](row) for row in rows]


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.parametrize("form", READERS)
def test_the_teacher_has_nothing_to_learn(form, kind, jobs, student):
    rows = exported_rows(form, jobs[kind], "--logprobs", 16)
    positions = [row.targets["position"].tolist() for row in read_rows(jobs[kind])]
    assert [(at + 1).tolist() for _, at, _, _ in rows] == positions
    # The stand-ins for what --mass cut have the tail's mean, and not their own probability.
    assert abs(mean_loss(student, rows, 0)) < (1e-3 if kind == "mass" else 1e-5)
    assert mean_loss(student, rows, 1) > 1
    assert mean_loss(student, rows, -1) > 1


def parquet_loss(student, row, shift):
    """Forward KL at each target, with the tail as one more entry."""
    logits = student(row["input_ids"][None]).logits[0].roll(shift, 0)[row["position"] - 1]
    ours = logits.double().softmax(1)
    if "logprobs" in row:
        theirs = row["logprobs"].exp()
    else:
        ours = ours.gather(1, row["top_ids"].clamp(min=0)) * (row["top_ids"] >= 0)
        ours = torch.column_stack([ours, 1 - ours.sum(1)])
        theirs = torch.column_stack([row["top_logprobs"], row["tail_logprob"]]).exp()
    return (theirs.xlogy(theirs) - theirs.xlogy(ours)).sum(1)


@pytest.mark.parametrize("kind", JOBS)
def test_nor_from_plain_parquet(kind, jobs, student):
    export("parquet", jobs[kind])
    rows = load("parquet").with_format("torch")
    right, late, early = (
        torch.cat([parquet_loss(student, row, shift) for row in rows]).mean()
        for shift in (0, 1, -1)
    )
    assert abs(right) < 1e-3  # logprobs rounded to float16 no longer add up to 1
    assert late > 1
    assert early > 1


@pytest.mark.parametrize("collator", [collate, collate_packed])
def test_plain_parquet_passes_through_collate(collator):
    teacher_job("out", "--logprobs", 8, "--mass", 0.99, "--draws", 3, "--kd-temperatures", "0.7,2")
    export("parquet", "out")
    expected = collator(list(Dataset("out")))
    logits = torch.randn(*expected["input_ids"].shape, 958)
    table = load("parquet")
    readings = [list(table.with_format(kind)) for kind in (None, "numpy", "torch")]
    for rows in [*readings, table.to_pandas().to_dict("records")]:
        batch = collator(rows)
        for name, values in expected.items():
            torch.testing.assert_close(batch[name], values, rtol=0, atol=0, check_dtype=False)
        assert batch["finish"] == list(table["finish"])
        options = {"tail": "draws", "temperature": 2}
        assert kd_loss(logits, batch, **options) == kd_loss(logits, expected, **options)


def test_axolotl_at_a_temperature(jobs, student):
    rows = exported_rows("axolotl", jobs["top"], "--kd-temperature", 2)
    assert abs(mean_loss(student, rows, 0, temperature=2)) < 1e-5
    assert mean_loss(student, rows, 0) > 0.05


def test_a_chat_gives_the_tokens_that_the_teacher_chose(jobs, student):
    """The job was greedy, so each token of an answer has the largest logit."""
    export("chat", jobs["top"], "--skip-unfit")
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    stored = [row for row in read_rows(jobs["top"]) if row.record in (0, 6)]
    for chat, row in zip(load("json"), stored, strict=True):
        tokens = tokenizer.apply_chat_template(chat["messages"], return_tensors="pt")["input_ids"]
        assert tokens[0, : len(row.tokens)].tolist() == row.tokens.tolist()
        answer = torch.arange(row.prompt_length, len(row.tokens))
        logits = student(tokens).logits[0]
        behind = logits.max(dim=1, keepdim=True).values - logits
        assert behind[answer - 1, tokens[0, answer]].mean() == 0
        assert behind[answer, tokens[0, answer]].mean() > 1
