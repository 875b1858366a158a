"""Chat templates against what Transformers made of them; see make_expected_chats.py."""

import gzip
import json
import random
import re
import shutil
from pathlib import Path

import pytest

from support import chats, harness
from support.template_snippets import VARIABLES, WRITTEN, random_snippets

EXPECTED = Path(__file__).parent / "expected/chats.json.gz"
TEMPLATES = sorted((Path(__file__).parent / "templates").glob("*.jinja"))
SNIPPETS = WRITTEN + random_snippets(seed=7, count=400)
ROUND = chats.request("one round")


@pytest.fixture(scope="module")
def expected():
    return json.loads(gzip.decompress(EXPECTED.read_bytes()))


def without_marks(source):
    return source.replace("endgeneration", "endif").replace(" generation ", " if true ")


def model_with(source):
    """The request that loads the demo's tokenizer with this template."""
    Path("template.jinja").write_text(source)
    return {"model": str(harness.TEACHER), "override": "template.jinja"}


def test_snippets(expected):
    replies = chats.probe([{"source": source, "variables": VARIABLES} for source in SNIPPETS])
    texts = {source: reply.get("text") for source, reply in zip(SNIPPETS, replies, strict=True)}
    assert texts == expected["snippets"]


@pytest.mark.parametrize("edit", [str, without_marks], ids=["marked", "inferred"])
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_text_and_answers(path, edit, expected):
    wanted = expected["templates"][path.stem]
    replies = chats.probe([model_with(edit(path.read_text())), *map(chats.request, chats.CHATS)])
    for name, reply in zip(chats.CHATS, replies[1:], strict=True):
        if wanted[name] is None:
            assert re.match(r"template.jinja: line \d+: ", reply["error"]), name
        elif (path.stem, name, edit) == ("bracketed", "assistant first", without_marks):
            assert "no single header" in reply["error"]
        else:
            assert reply.get("text") == wanted[name]["text"], (name, reply)
            assert chats.marked_characters(reply) == chats.covered(wanted[name]["marks"]), name


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_no_text_in_a_message_moves_an_inferred_edge(path):
    pieces = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "assistant\n", "Model:", " [/ask]"]
    pieces += ["</think>", "<", "é", "潮", " ", "\n", "\0", "{{ 1 }}", "Xq2v7kzw"]
    rng = random.Random(path.stem)

    def said():
        return "".join(rng.choices(pieces, k=rng.randrange(6)))

    def chat():
        rounds = range(rng.randrange(1, 5))
        return [turn for _ in rounds for turn in (chats.user(said()), chats.assistant(said()))]

    requests = [{"messages": chat(), "answers": True} for _ in range(300)]
    marked = chats.probe([model_with(path.read_text()), *requests])[1:]
    assert all(reply["answers"] for reply in marked)
    assert chats.probe([model_with(without_marks(path.read_text())), *requests])[1:] == marked


@pytest.mark.parametrize("edit", [str, without_marks], ids=["marked", "inferred"])
def test_a_macro_may_print_the_chat(edit):
    source = edit(TEMPLATES[0].read_text())
    wrapped = f"{{% macro all() %}}{source}{{% endmacro %}}{{{{ all() }}}}"
    _, direct = chats.probe([model_with(source), chats.request("rounds")])
    assert len(direct["answers"]) == 2
    assert chats.probe([model_with(wrapped), chats.request("rounds")])[1] == direct


EACH = "{% for m in messages %}"
CALLS = chats.request("tool result")


@pytest.mark.parametrize("marked", [False, True], ids=["inferred", "marked"])
@pytest.mark.parametrize(
    ("header", "prompt"),
    [
        ("<|im_start|>assistant\n", "<|im_start|>assistant\n"),
        ("<|im_start|>assistant\n", "\n<|im_start|>assistant\n"),
        ("\n<|im_start|>assistant\n", "<|im_start|>assistant\n"),
        ("<|im_start|>assistant\n", " <|im_start|>assistant\n<think>"),
        ("<|im_start|>assistant\n", "<|im_start|>model\n"),
        ("<|im_start|> assistant\n", "<|im_start|>assistant\n"),
        ("### Response:\n", "ASSISTANT:"),
        ("### Response:\n", "\n"),
        ("### Response:\n", ""),
    ],
)
def test_a_header_is_no_target_whatever_the_generation_prompt(header, prompt, marked):
    turn = "{{ header }}{{ m.content }}<|im_end|>"
    turn = "{% generation %}" + turn + "{% endgeneration %}" if marked else turn
    source = (
        EACH + "{% if m.role == 'user' %}<|im_start|>user {{ m.content }}<|im_end|>"
        "{% else %}" + turn + "{% endif %}{% endfor %}{{ prompt if add_generation_prompt }}"
    )
    asked = chats.request("rounds", header=header, prompt=prompt)
    _, reply = chats.probe([model_with(source), asked])
    assert chats.answers(reply) == ["At six.<|im_end|>", "At noon.<|im_end|>"]


@pytest.mark.parametrize(
    ("source", "asked", "reason"),
    [
        ("{{ messages | map(attribute='content') | join }}", ROUND, "its own round of a loop"),
        (EACH + "{{ m.role }}{% endfor %}", ROUND, "leaves out or changes the text"),
        (EACH + "{{ m.content if m.content != 'At six.' }}{% endfor %}", ROUND, "print nothing"),
        (
            EACH + "{{ 'Last' if loop.last else m.role }}: {{ m.content }}{% endfor %}",
            ROUND,
            "does not start as the generation prompt does",
        ),
        (
            EACH + "{{ m.content if m.role != 'tool' }}"
            "{{ loop.nextitem.content if m.tool_calls }}{% endfor %}",
            CALLS,
            "its own round of a loop",
        ),
        (
            EACH + "{% if m.content != 'Six.' and (loop.previtem or m).role != 'tool' %}"
            "{{ m.role }}: {% endif %}"
            "{{ m.content }}{% endfor %}",
            CALLS | {"messages": [*CALLS["messages"], chats.user("?"), chats.assistant("Six.")]},
            "does not start as the generation prompt does",
        ),
        (
            "{% set x %}\n{% generation %}a{% endgeneration %}{% endset %}{{ x }}",
            ROUND,
            "line 2: a generation block's text goes into a variable",
        ),
    ],
)
def test_uncertain_answers_are_refused(source, asked, reason):
    _, plain, reply = chats.probe([model_with(source), asked | {"answers": False}, asked])
    assert "text" in plain
    assert reason in reply["error"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"messages": []}, "one or more message objects"),
        ({"messages": ["Hello"]}, "one or more message objects"),
        ({"tools": {"name": "tide"}}, "'tools' must be a list of objects"),
        ({"variables": {"add_generation_prompt": True}}, "'add_generation_prompt' cannot be set"),
    ],
)
def test_bad_requests(change, reason):
    assert reason in chats.probe([model_with("a"), ROUND | change])[1]["error"]


def load(files, *requests):
    """The replies to loading a folder of these files, and to the requests."""
    shutil.rmtree("model", ignore_errors=True)
    Path("model/additional_chat_templates").mkdir(parents=True)
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        Path("model", name).write_bytes(text.encode())
    plain = {"messages": ROUND["messages"]}
    return chats.probe([{"model": "model"}, *(plain | request for request in requests or [{}])])


def test_which_file_wins():
    named = [{"name": "default", "template": "listed"}, {"name": "tool_use", "template": "tooled"}]
    files = {
        "chat_template.jinja": "file",
        "additional_chat_templates/tool_use.jinja": "tool file",
        "tokenizer_config.json": {"chat_template": named},
        "chat_template.json": {"chat_template": "processor"},
    }
    winners = [("file", "tool file"), (None, "tool file"), ("listed", "tooled"), ("processor",) * 2]
    for name, texts in zip(list(files), winners, strict=True):
        replies = load(files, {}, {"tools": []})
        assert tuple(reply.get("text") for reply in replies[1:]) == texts
        del files[name]
    assert load(files)[0] == {"hash": None}


def test_special_tokens():
    source = {"chat_template.jinja": "{{ bos_token }} {{ eos_token }} {{ image_token }}"}
    config = {"bos_token": {"content": "<a>"}, "eos_token": "<b>", "image_token": "<i>"}
    older = {"special_tokens_map.json": {"eos_token": "<old>"}}
    newer = {"added_tokens_decoder": {}}
    llama = {"tokenizer_class": "LlamaTokenizerFast", "eos_token": None}
    cases = [
        ({"tokenizer_config.json": config}, "<a> <b> <i>"),
        ({"tokenizer_config.json": config} | older, "<a> <old> <i>"),
        ({"tokenizer_config.json": config | newer} | older, "<a> <b> <i>"),
        ({"tokenizer_config.json": llama}, "<s>  "),
    ]
    replies = [load(source | files) for files, _ in cases]
    assert [reply["text"] for _, reply in replies] == [text for _, text in cases]
    assert len({loaded["hash"] for loaded, _ in replies}) == 3
    assert load(source | cases[0][0], {"variables": {"eos_token": 1}})[1]["text"] == "<a> 1 <i>"


def test_a_bom_and_crlf_change_neither_text_nor_hash():
    source = TEMPLATES[0].read_text()
    clean = load({"chat_template.jinja": source})
    assert "text" in clean[1]
    assert load({"chat_template.jinja": "\ufeff" + source.replace("\n", "\r\n")}) == clean
    assert load({"chat_template.jinja": source + "."})[0] != clean[0]


def test_a_broken_template_fails_the_load_only_if_it_was_asked_for():
    loaded, reply = load({"chat_template.jinja": "a\n{% include 'b' %}"})
    assert "hash" in loaded
    assert reply == {"error": "chat_template.jinja: line 2: the tag 'include' is not supported"}
    assert "template.jinja: line 1: " in chats.probe([model_with("{{")])[0]["error"]
