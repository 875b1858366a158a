"""Datasets as the `datasets` library writes them, from their folder to a trained student."""

import json
import sys
from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from support.harness import ROOT, TEACHER, llmbatch, read_rows
from support.tables import chats_with_tools, needs_arrow

sys.path.insert(0, str(ROOT / "jobs"))
import train_student

pytestmark = needs_arrow

CHATS = chats_with_tools(8)
# A null that Arrow added to a tool or to a call's arguments would show in this one's text.
TEMPLATE = """\
<|im_start|>tools
{% for tool in tools %}{{ tool | tojson(sort_keys=true) }}{% endfor %}<|im_end|>
{% for turn in messages %}<|im_start|>{{ turn.role }}
{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}
{{- turn.content }}
{%- for call in turn.tool_calls %}{{ call.function | tojson(sort_keys=true) }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
OPTIONS = ["--model", TEACHER, "--chat-template=tools.jinja"]


@pytest.fixture
def wanted_ids():
    Path("tools.jinja").write_text(TEMPLATE)
    render = AutoTokenizer.from_pretrained(TEACHER).apply_chat_template
    return [
        render(chat["messages"], tools=chat["tools"], chat_template=TEMPLATE)["input_ids"]
        for chat in CHATS
    ]


def with_structs():
    return datasets.Dataset.from_list(CHATS)


def with_json_columns():
    of_json = datasets.List(datasets.Json())
    kinds = {"id": datasets.Value("int64"), "tools": of_json, "messages": of_json}
    return datasets.Dataset.from_list(CHATS, features=datasets.Features(kinds))


def as_on_the_hub(dataset, folder):
    for n in range(2):
        dataset.shard(2, n).to_parquet(f"{folder}/data/train-0000{n}-of-00002.parquet")
    Path(folder, "README.md").write_text("---\nconfigs:\n- config_name: default\n---\n")


def saved(dataset, folder):
    datasets.DatasetDict(train=dataset).save_to_disk(folder, num_shards={"train": 3})


@pytest.mark.parametrize("make", [with_structs, with_json_columns])
@pytest.mark.parametrize("write", [as_on_the_hub, saved])
def test_a_folder_gives_the_tokens_of_transformers(wanted_ids, make, write):
    write(make(), "chats")
    lines = llmbatch("tokenize", *OPTIONS, "chats").stdout.splitlines()
    assert [json.loads(line)["input_ids"] for line in lines] == wanted_ids


def test_saved_splits_are_named():
    with_structs().train_test_split(2).save_to_disk("chats")
    assert "train, test" in llmbatch("plan", "--model", TEACHER, "chats", status=2).stderr


def divergence_from_teacher(student, rows):
    teacher, student = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        for path in (TEACHER, student)
    )
    total = 0
    for row in rows:
        tokens, places = torch.tensor(row.tokens).long()[None], row.targets["position"] - 1
        ours, theirs = (x(tokens).logits[0, places].log_softmax(1) for x in (student, teacher))
        total += (theirs.exp() * (theirs - ours)).sum(1).mean().item()
    return total / len(rows)


def test_parquet_with_tools_and_reasoning_goes_from_its_folder_to_a_trained_student(wanted_ids):
    as_on_the_hub(with_structs(), "chats")
    llmbatch(*OPTIONS, "--device=cpu", "chats")
    llmbatch("verify", "chats.logprobs")
    rows, tokenizer = read_rows("chats.logprobs"), AutoTokenizer.from_pretrained(TEACHER)
    assert [row.tokens.tolist() for row in rows] == wanted_ids
    assert tokenizer.decode(rows[0].tokens[rows[0].targets["position"]]) == (
        '{"arguments": {"port": "Brest"}, "name": "next_tide"}<|im_end|>'
        "<think>The tool has spoken.</think>At 14:32.<|im_end|>"
    )

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(TEACHER, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(config).save_pretrained("student")
    tokenizer.save_pretrained("student")
    paths = ["--student=student", "--data=chats.logprobs", "--output_dir=trained"]
    steps = ["--max_steps=20", "--per_device_train_batch_size=2", "--learning_rate=0.01"]
    train_student.main([*paths, *steps, "--use_cpu"])
    assert divergence_from_teacher("trained", rows) < divergence_from_teacher("student", rows) / 2
