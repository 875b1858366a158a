"""Every row shape on a real tokenizer and chat template, live against Transformers."""

import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from harness import write_jsonl
from row_oracle import expected_rows
from row_shapes import EXAMPLES, TRIALS, example_records, model_for, tokenize

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIECES = ["the", " re", "ad", " ", "  ", "\n", "\n\n", "\t", "é", "e\u0301", "語", "🙂", "42", "'s"]
PIECES += ["{{ x }}", "assistant", "\r\n", '"', "\\", "\u00a0"]


@pytest.fixture(scope="module")
def smollm():
    return Path(snapshot_download(REPO, allow_patterns=["*.json", "*.jinja"]))


def awkward_records(count):
    """Each shape of text, with answers that start and end where tokens would like to merge."""
    rng = random.Random(0)

    def words():
        return "".join(rng.choices(PIECES, k=rng.randint(1, 8)))

    def chat(length):
        return [{"role": ("user", "assistant")[i % 2], "content": words()} for i in range(length)]

    for _ in range(count):
        yield {"text": f"1 {words()}"}
        yield {"prompt": words()}
        yield {"prompt": f"1 {words()}", "completion": words()}
        yield {"prompt": chat(3), "completion": chat(2)[1:]}
        yield {"messages": chat(rng.randint(1, 6))}
        yield {"conversations": [{"from": who, "value": words()} for who in ("human", "gpt")]}
        yield {"instruction": words(), "input": words(), "output": words()}
        yield {"body": {"messages": chat(1)}}


@pytest.mark.parametrize("name", TRIALS)
def test_ids_and_targets_equal_those_from_transformers(name, smollm, tmp_path):
    trial = TRIALS[name]
    model = model_for(trial, smollm, tmp_path)
    awkward = list(awkward_records(100))
    rows = tokenize(model, *trial.flags(), *EXAMPLES, write_jsonl("awkward.jsonl", awkward))
    records = example_records() + awkward
    for record, row, wanted in zip(
        records, rows, expected_rows(model, records, trial), strict=True
    ):
        assert row == wanted, record
