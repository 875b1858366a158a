"""Real templates render as in Transformers, byte for byte, and fail where they fail there."""

import json

import jinja2
import pytest
from transformers import AutoTokenizer

from chat_models import TEMPLATES, fixed_date, nulls_kept, with_reasoning_aliases, write_model
from real_tokenizers import folder
from support import chats

VARIABLES = [
    {},
    {"enable_thinking": False, "thinking": False, "reasoning_effort": "none"},
    {
        "enable_thinking": True,
        "thinking": True,
        "reasoning_effort": "high",
        "preserve_thinking": True,
        "clear_thinking": False,
        "add_vision_id": True,
        "builtin_tools": ["browser", "python", "code_interpreter"],
        "tools_in_user_message": False,
        "documents": [{"title": "Tides", "text": "Twice a day."}],
    },
]


def requests():
    for name, chat in chats.CHATS.items():
        messages = with_reasoning_aliases(chat)
        tools = chats.TOOLS if name in chats.USES_TOOLS or name == "parts" else None
        for variables in VARIABLES:
            common = {"tools": tools, "variables": variables}
            yield common | {"messages": messages, "add_generation_prompt": False}
            yield common | {"messages": messages[:-1], "add_generation_prompt": True}


def assert_renders_as_transformers(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    asked = list(requests())
    replies = chats.probe([{"model": str(model)}, *asked])[1:]
    for request, reply in zip(asked, replies, strict=True):
        try:
            with fixed_date(), nulls_kept():
                text = tokenizer.apply_chat_template(
                    request["messages"],
                    tools=request["tools"],
                    add_generation_prompt=request["add_generation_prompt"],
                    tokenize=False,
                    **request["variables"],
                )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            assert "error" in reply, (request, error)
            if type(error) is jinja2.TemplateError:  # from raise_exception
                assert str(error).split("\n")[0][:100] in reply["error"]
        else:
            assert reply == {"text": text}, request
    assert any("text" in reply for reply in replies)


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_from_trl(name, tmp_path):
    assert_renders_as_transformers(write_model(tmp_path / "model", TEMPLATES[name].read_text()))


def test_smollm2():
    assert_renders_as_transformers(folder("smollm2"))


TOKENS = "{{ [bos_token, eos_token, unk_token, pad_token, image_token, boi_token] }}"
NAMED = [{"name": "default", "template": "listed"}, {"name": "tool_use", "template": "tooled"}]


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"tokenizer_class": "LlamaTokenizerFast", "unk_token": None}, {}),
        ({"tokenizer_class": "Qwen2Tokenizer"}, {}),
        ({"image_token": "<i>", "extra_special_tokens": {"boi_token": "<b>"}}, {}),
        ({"bos_token": {"__type": "AddedToken", "content": "<a>"}}, {}),
        ({"eos_token": "<e>"}, {"special_tokens_map.json": '{"eos_token": "<old>"}'}),
        ({"added_tokens_decoder": {}}, {"special_tokens_map.json": '{"eos_token": "<old>"}'}),
        ({"chat_template": NAMED}, {}),
        ({"chat_template": NAMED}, {"chat_template.jinja": "file"}),
        ({}, {"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tool"}),
        ({}, {"chat_template.json": '{"chat_template": "processor"}'}),
    ],
)
def test_templates_and_tokens_come_from_the_same_files(config, files, tmp_path):
    model = write_model(tmp_path / "model", "")
    (model / "chat_template.jinja").unlink()
    (model / "additional_chat_templates").mkdir()
    config = {"tokenizer_class": "TokenizersBackend", "chat_template": TOKENS} | config
    for name, content in (files | {"tokenizer_config.json": json.dumps(config)}).items():
        (model / name).write_text(content)
    chat = chats.CHATS["one round"]
    tokenizer = AutoTokenizer.from_pretrained(model)
    for tools in (None, []):
        _, reply = chats.probe([{"model": str(model)}, {"messages": chat, "tools": tools}])
        assert reply == {"text": tokenizer.apply_chat_template(chat, tools, tokenize=False)}
