"""An answer's special tokens reach the exports, `show` and the report."""

import json
import shutil
from pathlib import Path

import pytest

from llmbatch import Dataset
from llmbatch._part import Part
from support.checkpoints import write_checkpoint
from support.exports import chat, export, package, read_export
from support.harness import llmbatch, read_rows, write_jsonl
from support.steering import ids
from support.variants import EOS

# The biases fall by more than the model's logits differ, and each token is used once.
ANSWER = [1, *ids("a"), 0, *ids("b"), EOS]
ASKED = chat("?") | {"logit_bias": {str(token): 100 - 20 * i for i, token in enumerate(ANSWER)}}
CASES = [
    ({}, "ab", "<|im_start|>a<|endoftext|>b"),
    ({"stop": "b"}, "a", "<|im_start|>a<|endoftext|>"),
    ({"stop": "<|endoftext|>"}, "a", "<|im_start|>a"),
    ({"stop_token_ids": [0]}, "a", "<|im_start|>a"),
    ({"logit_bias": {str(ANSWER[1]): 100, str(EOS): 50}}, "a", "a"),
    ({"max_tokens": 3}, "a", "<|im_start|>a<|endoftext|>"),
]
RAW_TEXTS = [raw for _, _, raw in CASES]


@pytest.fixture
def job():
    model = write_checkpoint("model", "llama2", edit=_quieten)
    records = write_jsonl("in.jsonl", [ASKED | own for own, _, _ in CASES])
    options = ["--device=cpu", "--temperature=0", "--repetition-penalty=100", "-o", "out"]
    # The template would put the special tokens in the prompt, where they are penalised too.
    Path("plain.jinja").write_text("{{ messages[0].content }}")
    llmbatch("--model", model, "--chat-template=plain.jinja", *options, records)
    return "out"


def _quieten(tensors):
    tensors["lm_head.weight"] *= 0.1


def exported_answers(job, *options):
    said = export("parquet", job, *options, to="table")
    export("chat", job, "--skip-unfit", *options, to="chats")
    in_table = [row["raw_text"] for row in read_export("table")]
    assert [line["messages"][-1]["content"] for line in read_export("chats")] == in_table[:-1]
    shutil.rmtree("table")
    shutil.rmtree("chats")
    return in_table, said


def test_special_tokens_are_kept_beside_the_text(job):
    for row, (_, text, raw) in zip(read_rows(job), CASES, strict=True):
        assert (row.json["text"], row.json.get("raw_text")) == (text, raw if raw != text else None)
    assert exported_answers(job)[0] == RAW_TEXTS
    assert '"<|endoftext|>"' in llmbatch("show", job, "--record", 0).stdout
    package("report", job)
    assert "&lt;|endoftext|&gt;" in Path("report.html").read_text()


def test_they_are_put_back_where_the_first_version_left_them_out(job, monkeypatch):
    manifest = json.loads(Path(job, "manifest.json").read_text())
    del manifest["input_revision"]
    monkeypatch.setattr(Dataset, "manifests", [manifest])

    def without_raw_text(_, line):
        return {key: value for key, value in json.loads(line).items() if key != "raw_text"}

    monkeypatch.setattr(Part, "_parsed", without_raw_text)
    assert exported_answers(job)[0] == RAW_TEXTS
    Path("model").rename("moved")
    texts, said = exported_answers(job)
    assert texts == [text for _, text, _ in CASES] and "unless --model is given" in said
    assert exported_answers(job, "--model", "moved")[0] == RAW_TEXTS
