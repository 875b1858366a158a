"""Chats as other programs save them, through real templates, against Transformers."""

import json
import re

import pytest
from transformers import AutoTokenizer

from chat_models import TEMPLATES, nulls_kept, write_model
from support.harness import llmbatch, write_jsonl
from support.row_spellings import PREFILLED, SHAPES, SPELLINGS, THOUGHT

# The variants for training take chats as the others do, and these few take only parts.
NAMES = [name for name in TEMPLATES if not re.search("_training|idefics|smolvlm|llava", name)]


def calls_of(messages):
    return [call for message in messages for call in message.get("tool_calls", [])]


def as_given(messages):
    pass


def with_argument_strings(messages):
    for call in calls_of(messages):
        arguments = call["function"]["arguments"]
        call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)


def with_null_content(messages):
    with_argument_strings(messages)
    for message in messages:
        if "tool_calls" in message:
            message["content"] = message["content"] or None


def with_ids(messages):
    results = [message for message in messages if message["role"] == "tool"]
    for number, (call, result) in enumerate(zip(calls_of(messages), results, strict=True)):
        call["id"] = result["tool_call_id"] = f"call{number:05}"


def render(tokenizer, record, change):
    """The text, or None where the template refuses the chat."""
    messages = json.loads(json.dumps(record["messages"]))
    change(messages)
    settings = {key: value for key, value in record.items() if key != "messages"}
    try:
        with nulls_kept():
            return tokenizer.apply_chat_template(messages, tokenize=False, **settings)
    except Exception:  # a template can raise any of Python's errors
        return None


def form_of_calls(tokenizer):
    """The first way to write a call that makes the template print it."""
    record = SHAPES["messages"](
        SPELLINGS["ShareGPT call"].meant, SPELLINGS["padded tools"].meant_fields
    )
    if re.fullmatch("(?s)(?!.*call00000).*draught.*", render(tokenizer, record, with_ids) or ""):
        return with_ids  # it prints none, but may match results to calls by them
    changes = [as_given, with_argument_strings, with_null_content, with_ids]
    return next((c for c in changes if "draught" in (render(tokenizer, record, c) or "")), as_given)


@pytest.mark.parametrize("name", NAMES)
def test_the_template_gets_the_chat_that_is_meant(name, tmp_path):
    model = write_model(tmp_path / name, TEMPLATES[name].read_text())
    tokenizer = AutoTokenizer.from_pretrained(model)
    change = form_of_calls(tokenizer)
    make = SHAPES["messages"]
    pairs = {
        kind: (make(s.saved, s.saved_fields), make(s.meant, s.meant_fields))
        for kind, s in SPELLINGS.items()
    } | {"prefilled": (PREFILLED, PREFILLED)}
    path = write_jsonl("rows.jsonl", [saved for saved, _ in pairs.values()])
    result = llmbatch("tokenize", "--model", model, "--targets", "all", path, status=None)
    rows = {row["record"]: row["input_ids"] for row in map(json.loads, result.stdout.splitlines())}
    for number, (kind, (_, meant)) in enumerate(pairs.items()):
        wanted = render(tokenizer, meant, change)
        # A think block that the template has no place for stays in the content.
        if wanted is None or ("after thinking" in kind and THOUGHT not in wanted):
            continue
        assert number in rows, (kind, re.findall(f"record {number} is.*", result.stderr))
        assert tokenizer.decode(rows[number]) == wanted, kind
    assert rows
