"""Preference pairs and packed rows, against what TRL and Transformers make of them."""

import json

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import extract_prompt, pack_dataset

from support.chats import assistant, user
from support.checkpoints import random_tokens
from support.harness import TEACHER, llmbatch, read_rows, write_jsonl

CHAT = [user("Hi"), assistant("Ho"), user("Name a colour.")]


@pytest.mark.parametrize(
    ("chosen", "rejected"),
    [
        ("Human: Hi\n\nAssistant: Good day.", "Human: Hi\n\nAssistant: Go away."),
        ("The sky is blue.", "The sky is green."),
        ("One, two", "One, two, three"),
        ([*CHAT, assistant("Red.")], [*CHAT, assistant("No.")]),
    ],
)
def test_the_prompt_of_a_pair_is_the_one_that_trl_extracts(chosen, rejected):
    implicit = {"chosen": chosen, "rejected": rejected}
    path = write_jsonl("pairs.jsonl", [implicit, extract_prompt(implicit)])
    lines = llmbatch("tokenize", "--model", TEACHER, "--preference", path).stdout.splitlines()
    rows = [json.loads(line) | {"record": None} for line in lines]
    assert rows[:2] == rows[2:]
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    for row, whole in zip(rows, (chosen, rejected), strict=False):
        encode = tokenizer if isinstance(whole, str) else tokenizer.apply_chat_template
        assert row["input_ids"] == encode(whole)["input_ids"]


def test_a_row_that_trl_packed_has_the_logprobs_of_transformers():
    sequences = [random_tokens(length, length) for length in (9, 4, 7)]
    (packed,) = pack_dataset(datasets.Dataset.from_dict({"input_ids": sequences}), 20)
    positions = [position for length in packed["seq_lengths"] for position in range(length)]
    records = [packed, {"input_ids": packed["input_ids"], "position_ids": positions}]
    path = write_jsonl("packed.jsonl", records)
    llmbatch("--model", TEACHER, "--device=cpu", "--split-packed", path)

    model = AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
    ids, at = torch.tensor([packed["input_ids"]]), torch.tensor([positions])
    with torch.no_grad():
        logprobs = model(ids, position_ids=at, use_cache=False).logits[0].log_softmax(1)
    rows = read_rows("packed.logprobs")
    assert len(rows) == 6
    for row in rows:
        whole = torch.tensor(row.targets["position"]).long() + row.json["token_offset"]
        expected = logprobs[whole - 1, ids[0, whole]]
        torch.testing.assert_close(
            torch.tensor(row.targets["logprob"]), expected, atol=1e-3, rtol=0
        )
