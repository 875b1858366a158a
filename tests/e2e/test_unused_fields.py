"""No field is passed over in silence: it is counted or, if --field names it, refused."""

import json
import re
from pathlib import Path

import pytest

from support.chats import assistant, call, user
from support.harness import TEACHER, llmbatch, write_jsonl
from support.row_shapes import EXAMPLES, tokenize, write_rich_model

CHAT = [user("Hi"), assistant("Ho")]
CALLS = [user("Hi"), assistant("Ho", reasoning="Hm.", tool_calls=[call(1, {})], weight=0.5)]
FOR_TEMPLATE = {"messages": CALLS, "tools": [{"name": "tide"}], "documents": [{"text": "Six."}]}
REQUEST = {"prompt": "One,", "response_format": {"type": "json_object"}, "max_tokens": 2}
NEUTRAL = {"presence_penalty": 0, "repetition_penalty": 1, "tool_choice": "auto", "images": []}
RECORDS = [
    {"messages": CHAT, "chosen": "Ho", "system": "Be brief.", "temperature": 0.5, "mine": 1},
    {"prompt": "One,", "chosen": " two", "rejected": " six", "max_tokens": 1, "n": 3},
    {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "position_ids": [0, 0, 1]},
    {"body": REQUEST | NEUTRAL},
    FOR_TEMPLATE,
    {"input_ids": [5] * 100},
    {"prompt_token_ids": [5] * 70, "labels": [5] * 70},
    {"text": 5, "chosen": "A reject counts for nothing."},
]
ONCE = "rejected system temperature position_ids response_format labels"
ONCE += " tools documents tool_calls reasoning weight"
IGNORED = {"chosen": 2} | dict.fromkeys(ONCE.split(), 1)
CUT = "--truncate cut 43 tokens from 2 records"  # 100 - 64, and 70 - 63
FLAGS = ["--model", TEACHER, "--truncate", "--max-model-len", 64, "--max-reject-fraction", 0.2]


def counted(text):
    return {name: int(n) for name, n in re.findall(r'"(\S+)" had no effect in (\d+) record', text)}


def plan(*arguments):
    return json.loads(llmbatch("plan", "--json", *arguments).stdout)


def test_plan_tokenize_and_the_job_count_the_same():
    path = write_jsonl("rows.jsonl", RECORDS)
    report = plan(*FLAGS, path)
    assert {name: entry["records"] for name, entry in report["ignored_fields"].items()} == IGNORED
    assert report["truncated_tokens"] == 43
    for text in (
        llmbatch("plan", *FLAGS, path).stdout,
        llmbatch("tokenize", *FLAGS, path).stderr,
        llmbatch(*FLAGS, path, "--device", "cpu", "--part-rows", 1, ranks=2).stderr,
    ):
        assert counted(text) == IGNORED
        assert CUT in text
        assert all(entry["advice"] in text for entry in report["ignored_fields"].values())


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("chosen", {"prompt": "One,", "chosen": " two"}),
        ("rejected_response", {"messages": CHAT, "rejected_response": "No"}),
        ("response", {"messages": CHAT[:1], "response": "Ho"}),
        ("output", {"prompt": "One,", "output": " two"}),
        ("system", {"messages": CHAT, "system": "Be brief."}),
        ("system_prompt", {"instruction": "Hi", "system_prompt": "Be brief."}),
        ("text", {"messages": CHAT, "text": "One, two."}),
        ("history", {"prompt": CHAT[:1], "history": [["Ha", "He"]]}),
        ("loss_mask", {"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}),
    ],
)
def test_the_option_that_is_advised_uses_the_field(name, record):
    path = write_jsonl("rows.jsonl", [record])
    advice = plan("--model", TEACHER, path)["ignored_fields"][name]["advice"]
    option = advice.split()[:2]
    assert name not in plan("--model", TEACHER, path, *option)["ignored_fields"]
    assert tokenize(TEACHER, path, *option) != tokenize(TEACHER, path)


def test_what_is_used_or_set_aside_on_purpose_is_not_counted(tmp_path):
    model = write_rich_model(TEACHER, tmp_path / "rich")
    path = write_jsonl("rows.jsonl", [FOR_TEMPLATE | {"seed": "a text"}])
    assert plan("--model", model, *EXAMPLES)["ignored_fields"] == {}
    assert plan("--model", model, "--regenerate", *EXAMPLES)["ignored_fields"] == {}
    assert list(plan("--model", model, path, "--field", "seed=none")["ignored_fields"]) == [
        "weight"
    ]


def test_reasoning_that_a_template_keeps_only_before_a_call_is_counted(tmp_path):
    model = write_rich_model(TEACHER, tmp_path / "rich")
    template = model / "chat_template.jinja"
    condition = "{% if turn.reasoning_content"
    template.write_text(template.read_text().replace(condition, f"{condition} and turn.tool_calls"))
    plain = [user("Hi"), assistant("Ho", reasoning="Hm.")]
    path = write_jsonl("rows.jsonl", [{"messages": chat} for chat in (plain, plain, CALLS)])
    assert plan("--model", model, path)["ignored_fields"]["reasoning"]["records"] == 2


@pytest.mark.parametrize(
    "field", ["completion=rejectd", "messages=chat", "system=sys", "max_tokens=limit", "id=é"]
)
def test_a_name_that_no_record_has_is_refused(field):
    path = write_jsonl("rows.jsonl", [{"messages": CHAT, "rejected": "rejectd chat sys limit"}] * 3)
    for command in (["plan"], ["tokenize"], ["-o", "out"]):
        result = llmbatch(*command, "--model", TEACHER, "--field", field, path, status=2)
        assert f"--field {field}: no record has" in result.stderr
        assert '"messages", "rejected"' in result.stderr and not result.stdout
    assert not Path("out").exists()


def test_a_name_may_be_rare_escaped_or_in_one_file_only():
    texts = write_jsonl("texts.jsonl", [{"text": "One, two."}] * 2000)
    Path("pairs.jsonl").write_text('{"text": "One."}\n' + json.dumps({"é/q": "One,", "a": " two"}))
    fields = ["--field", "prompt=é/q", "--field", "completion=a"]
    report = plan("--model", TEACHER, *fields, texts, "pairs.jsonl")
    assert report["shapes"] == {"score": {"text": 2001, "prompt+completion": 1}}
    assert report["ignored_fields"]["--field"]["records"] == 2001


@pytest.mark.parametrize(
    ("key", "record"),
    [
        ("seed", {"prompt": "One,", "seed": "a text"}),
        ("labels", {"input_ids": [5, 6, 7], "labels": "positive"}),
        ("system", {"instruction": "Hi", "system": "linux"}),
        ("input_ids", {"input_ids": [5, 6, 7], "messages": CHAT}),
        ("prompt", {"prompt": "Count.", "text": "One, two."}),
    ],
)
def test_any_name_hides_a_field_with_a_warning(key, record):
    path = write_jsonl("rows.jsonl", [record])
    bare = write_jsonl("bare.jsonl", [{name: record[name] for name in record if name != key}])
    result = llmbatch("tokenize", "--model", TEACHER, "--field", f"{key}=unused", path)
    assert result.stdout == llmbatch("tokenize", "--model", TEACHER, bare).stdout
    assert f'so "{key}" is left unread' in result.stderr


@pytest.mark.parametrize("key", ["completion", "messages"])
def test_a_slip_does_not_hide_what_is_scored(key):
    path = write_jsonl("rows.jsonl", [{"prompt": "Hi", key: CHAT, "chosen": CHAT}])
    result = llmbatch("tokenize", "--model", TEACHER, "--field", f"{key}=chosn", path, status=2)
    assert f"error: --field {key}=chosn: no record has" in result.stderr


def test_what_stands_where_it_is_not_read_is_counted():
    parts = [{"type": "text", "text": "Ha", "train": False}, {"type": "text", "text": "Ho"}]
    records = [
        {"messages": [user("Hi"), assistant(parts)]},
        {"instruction": "Hi", "output": "Ho", "reasoning_content": "Hm."},
        {"body": {"messages": CHAT, "extra_body": {"continue_final_message": True}}},
        {"prompt_token_ids": [5, 6], "completion_ids": [7]},
    ]
    report = plan("--model", TEACHER, write_jsonl("rows.jsonl", records))
    names = {"weight", "reasoning_content", "extra_body", "completion_ids"}
    assert report["ignored_fields"].keys() == names
