"""What the teacher stores under each setting, and a student's logits for the same rows."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from llmbatch import Dataset, collate
from loss_oracle import VOCAB
from support import harness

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


@pytest.fixture(scope="session")
def rows_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    records = harness.write_jsonl(folder / "records.jsonl", RECORDS)

    def rows(name):
        if not (folder / name).exists():
            where = ["--device", "cpu", "--threads", 1, "-o", folder / name]
            harness.llmbatch("--model", harness.TEACHER, *where, *JOBS[name], records)
        return list(Dataset(folder / name))

    return rows


@pytest.fixture(scope="session")
def batch_of(rows_of):
    return lambda name: collate(rows_of(name))


@pytest.fixture(scope="session")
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
