"""The assistant's turns that we infer for real templates, against TRL's marked variants."""

import itertools
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from chat_models import TEMPLATES, fixed_date, write_model
from llmbatch._export import harmony
from real_tokenizers import folder
from support import chats
from support.chats import covered, marked_characters, request

MARKED = [
    name for name, path in TEMPLATES.items() if re.search("{%-? generation", path.read_text())
]
UNMARKED = [name for name in TEMPLATES if name not in MARKED]
# OLMo 3's variants close the last turn with another token, so no text is the same.
PAIRED = [
    n for n in UNMARKED if f"{n}_training" in TEMPLATES and not n.startswith("olmo3_instruct")
]

# What only one side counts, besides the line end that TRL marks after a closing token.
# docs/chat-templates.md gives the reasons.
ONLY_THEIRS = {
    r"phi": {"</s>", "\n</s>"},
    r"gemma4|diffusion_gemma": {"<|tool_response>"},
}
ONLY_OURS = {r"qwen3_(5|6|8|thinking)": {"\n"}, r"gemma4_v(5|10)": {"<|channel>thought\n"}}
REASONING = re.compile(r"<think>.*\w.*</think>\s*", re.DOTALL)
# The headers that templates mark, and we do not score.
MARKED_HEADERS = {
    r"laguna(_v.)?$": {"<assistant>", "<assistant>\n"},
    r"muse_spark$": {"<|start|>assistant"},
}
# The chats in which we find no turns, though the template renders them.
REFUSED = {
    r"deepseekv3_v[2456]|deepseekv4": {"assistant first"},
    r"deepseekv3_v[56]|gemma4|diffusion_gemma": {"twice in a row"},
    r"idefics|smolvlm$": chats.CHATS.keys() - {"parts", "image"},
    r"inkling": {"no content"},
    r"qwen3(_instruct|_thinking|$)": {"parts", "image"},
}


def listed(table, name):
    return set().union(*(items for pattern, items in table.items() if re.match(pattern, name)))


def our_replies(name, tmp_path, requests):
    model = write_model(tmp_path / name, TEMPLATES[name].read_text())
    return chats.probe([{"model": str(model)}, *requests])[1:]


def transformers_marks(name, asked):
    """The text and its marked ranges, in characters."""
    with fixed_date():
        [text], [ranges] = render_jinja_template(
            [asked["messages"]],
            tools=asked["tools"],
            chat_template=TEMPLATES[name].read_text(),
            return_assistant_tokens_mask=True,
            bos_token="<s>",
            eos_token="</s>",
            **asked["variables"],
        )
    return text, ranges


def pieces(text, positions):
    runs = itertools.groupby(range(len(text)), positions.__contains__)
    return {"".join(text[at] for at in run) for is_among, run in runs if is_among}


@pytest.mark.parametrize("name", PAIRED)
def test_inferred_turns_agree_with_the_training_variant(name, tmp_path):
    cases = list(itertools.product(chats.CHATS, (True, False)))
    requests = [request(chat, enable_thinking=thinks) for chat, thinks in cases]
    replies = our_replies(name, tmp_path, requests)
    variants = our_replies(f"{name}_training", tmp_path, requests)
    compared = 0
    for (chat, thinks), asked, reply, variant in zip(
        cases, requests, replies, variants, strict=True
    ):
        if "cannot tell" in reply.get("error", ""):
            assert chat in listed(REFUSED, name), reply
        # GLM's variants add a last closing token.
        if "text" not in reply or not variant.get("text", "").startswith(reply["text"]):
            continue
        ours = marked_characters(reply)
        theirs = covered(transformers_marks(f"{name}_training", asked)[1])
        assert pieces(reply["text"], theirs - ours) <= {"\n", *listed(ONLY_THEIRS, name)}, chat
        only_ours = pieces(reply["text"], ours - theirs) - listed(ONLY_OURS, name)
        assert all(not thinks and REASONING.fullmatch(piece) for piece in only_ours), chat
        compared += 1
    assert compared > 0


def test_qwen3_drops_earlier_reasoning_that_its_variant_keeps(tmp_path):
    asked = request("reasoning")
    [reply] = our_replies("qwen3", tmp_path, [asked])
    text, ranges = transformers_marks("qwen3_training", asked)
    earlier, last = (text[start:end].rstrip() for start, end in ranges)
    assert chats.answers(reply) == [earlier.partition("</think>\n\n")[2], last]


def test_gpt_oss_is_scored_on_every_channel_and_on_its_closing_tokens(tmp_path):
    """Only the last answer keeps its reasoning, and ends as a generated one does."""
    messages = [
        chats.user("When?"),
        chats.assistant("At six.", thinking="Dropped."),
        chats.user("And then?"),
        chats.assistant("", tool_calls=[chats.call(1, {"day": 2})]),
        chats.result(1, "noon"),
        chats.assistant("At noon.", thinking="It says so."),
    ]
    [reply] = our_replies("gptoss", tmp_path, [{"messages": messages, "answers": True}])
    assert chats.answers(reply) == [
        "<|channel|>final<|message|>At six.<|end|>",
        ' to=functions.tide<|channel|>commentary json<|message|>{"day": 2}<|call|>',
        "<|channel|>analysis<|message|>It says so.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>At noon.<|return|>",
    ]


@pytest.mark.parametrize(
    "answer",
    [
        "<|channel|>final<|message|>At\nsix.",
        "<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant"
        ' to=functions.tide<|channel|>commentary json<|message|>{"day": 2}',
    ],
)
def test_gpt_oss_renders_an_exported_answer_as_it_was_written(answer):
    messages = [chats.user("When?"), harmony.as_message(answer)]
    [text], _ = render_jinja_template([messages], chat_template=TEMPLATES["gptoss"].read_text())
    closing = "<|call|>" if "functions" in answer else "<|return|>"
    assert text.endswith(f"When?<|end|><|start|>assistant{answer}{closing}")


@pytest.mark.parametrize("name", MARKED)
def test_marks_cover_what_they_cover_in_transformers_but_headers(name, tmp_path):
    requests = [request(chat) for chat in ("spaces", "parts", "reasoning", "tool rounds")]
    replies = our_replies(name, tmp_path, requests)
    assert any("text" in reply for reply in replies)
    for asked, reply in zip(requests, replies, strict=True):
        if "text" in reply:
            ours, theirs = marked_characters(reply), covered(transformers_marks(name, asked)[1])
            assert ours <= theirs
            assert pieces(reply["text"], theirs - ours) <= listed(MARKED_HEADERS, name)
            assert (ours != theirs) == bool(listed(MARKED_HEADERS, name))
        else:
            assert "generation block" not in reply["error"]


@pytest.mark.parametrize("name", UNMARKED)
def test_a_rendered_chat_within_each_message_moves_no_edge(name, tmp_path):
    def rounds(first, second, asked):
        wrap = chats.parts if re.match("idefics|smolvlm|llava", name) else str
        turns = [chats.user(wrap(asked)), chats.assistant(wrap(first))]
        return {"messages": [*turns, turns[0], chats.assistant(wrap(second))], "answers": True}

    [plain] = our_replies(name, tmp_path, [rounds("ONE", "TWO", "ASKED")])
    assert [re.findall("ONE|TWO|ASKED", turn) for turn in chats.answers(plain)] == [
        ["ONE"],
        ["TWO"],
    ]
    # Templates take reasoning out of content, and gpt-oss refuses its channels there.
    nested = re.sub(r"</?think>|<\|channel\|?>|<channel\|>", "", plain["text"]).strip()
    [_, reply] = chats.probe([{"model": str(tmp_path / name)}, rounds(nested, nested, nested)])
    expected = [re.sub("ONE|TWO", lambda _: nested, turn) for turn in chats.answers(plain)]
    assert chats.answers(reply) == expected


@pytest.mark.parametrize(
    ("tokenizer", "template", "expected"),
    [
        ("smollm2", "smollm2", ["At six.<|im_end|>", "At noon.<|im_end|>"]),
        ("llama3", "llama3_1", ["At six.<|eot_id|>", "At noon.<|eot_id|>"]),
        ("mistral", "mistral", [" At six.</s>", " At noon.</s>"]),
    ],
)
def test_with_a_real_tokenizer(tokenizer, template, expected):
    model = {"model": str(folder(tokenizer)), "override": str(TEMPLATES[template])}
    assert chats.answers(chats.probe([model, request("rounds")])[1]) == expected
