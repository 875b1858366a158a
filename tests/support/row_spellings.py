"""Chats as other programs save them, each beside the chat that is meant, in every shape."""

import json
from dataclasses import dataclass, field

from support.chats import assistant, parts, system, thinker, user

ASKED, AGAIN, ANSWERED = user("High water?"), user("And low?"), assistant("At six.")
THOUGHT = "The table says six."


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties][:1]}
    return {"name": name, "description": "Looks it up.", "parameters": parameters}


def wrapped(entry, **more):
    return {"type": "function", "function": entry, **more}


TEXT = {"type": "string", "description": "A name."}
OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Any.", "default": None}
SCHEMAS = [function("tide", port=TEXT, boat=OPTIONAL), function("moon", day=TEXT)]
TOOLS = {"tools": [wrapped(schema) for schema in SCHEMAS]}
TIDE = {"name": "tide", "arguments": {"port": "Århus", "boat": {"draught": 0.1}}}
MOON = {"name": "moon", "arguments": {"day": "today"}}
RESULT = {"role": "tool", "content": "06:10"}


def calling(*functions, content="", **more):
    return assistant(content, tool_calls=[wrapped(entry) for entry in functions], **more)


def said(speaker, value):
    return {"from": speaker, "value": value}


def valued(kind, value):
    return {"type": kind, "value": value}


def in_string(entry):
    return entry | {"arguments": json.dumps(entry["arguments"], ensure_ascii=False)}


def unscored(turn):
    """The oracle's own mark."""
    return turn | {"is_context": True}


@dataclass(frozen=True)
class Spelling:
    """The turns that follow the user's first, and the record's other fields."""

    saved: list
    meant: list
    saved_fields: dict = field(default_factory=dict)
    meant_fields: dict = field(default_factory=dict)


def of_call(*saved, meant=None, tools=TOOLS):
    return Spelling([*saved, ANSWERED], [meant or calling(TIDE), RESULT, ANSWERED], tools, TOOLS)


def of_tools(saved, meant=TOOLS["tools"]):
    return Spelling([ANSWERED], [ANSWERED], {"tools": saved}, {"tools": meant})


def of_reasoning(saved):
    return Spelling([saved], [thinker("At six.", THOUGHT)])


def of_mark(name, out, kept):
    wrong = assistant("At five.")
    saved = [wrong | {name: out}, AGAIN, ANSWERED | {name: kept}]
    return Spelling(saved, [unscored(wrong), AGAIN, ANSWERED])


PADDED_TOOLS = [
    wrapped(function("tide", port=TEXT | {"default": None}, boat=OPTIONAL, day=None), strict=None),
    wrapped(function("moon", day=TEXT | {"anyOf": None}, port=None, boat=None)),
]
PADDED_ARGUMENTS = {"port": "Århus", "day": None, "boat": {"draught": 0.1, "keel": None}}
REQUIRED_NULL = {"name": "tide", "arguments": {"port": None}}
NULL_IN_STRING = {"name": "tide", "arguments": {"port": "Århus", "boat": None}}
NO_ARGUMENTS = {"name": "tide", "arguments": {}}
DOCUMENT = {"title": "Tables", "text": "High water is at six."}
OBSERVED = said("observation", "06:10")

SPELLINGS = {
    "arguments in a string": of_call(calling(in_string(TIDE), content=None), RESULT),
    "empty arguments": of_call(
        calling(TIDE | {"arguments": ""}), RESULT, meant=calling(NO_ARGUMENTS)
    ),
    "no arguments": of_call(calling({"name": "tide"}), RESULT, meant=calling(NO_ARGUMENTS)),
    "calls in a string": of_call(assistant("", tool_calls=json.dumps([wrapped(TIDE)])), RESULT),
    "function_call member": of_call(
        assistant(None, function_call=in_string(TIDE)), RESULT | {"role": "function"}
    ),
    "ShareGPT call": of_call(said("function_call", json.dumps(TIDE)), OBSERVED),
    "ShareGPT call with a string": of_call(
        said("function_call", json.dumps([in_string(TIDE)])), OBSERVED
    ),
    "ShareGPT call in tags": of_call(
        said("function_call", f"<tool_call>\n{json.dumps(TIDE)}\n</tool_call>"), OBSERVED
    ),
    "ShareGPT call after thinking": of_call(
        said("function_call", f"<think>\n{THOUGHT}\n</think>\n\n{json.dumps(TIDE)}"),
        OBSERVED,
        meant=thinker("", THOUGHT, tool_calls=[wrapped(TIDE)]),
    ),
    "call as a part": of_call(assistant([valued("tool_call", json.dumps(TIDE))]), RESULT),
    "ms-swift calls": Spelling(
        [
            assistant("Let me look."),
            *({"role": "tool_call", "content": json.dumps(entry)} for entry in (TIDE, MOON)),
            *[RESULT | {"role": "tool_response"}] * 2,
            ANSWERED,
        ],
        [calling(TIDE, MOON, content="Let me look."), RESULT, RESULT, ANSWERED],
        TOOLS,
        TOOLS,
    ),
    "padded arguments": of_call(
        calling(TIDE | {"arguments": PADDED_ARGUMENTS}, name=None),
        RESULT | {"tool_calls": None},
        tools={"tools": PADDED_TOOLS},
    ),
    "a required null": of_call(calling(REQUIRED_NULL), RESULT, meant=calling(REQUIRED_NULL)),
    "a null in a string": of_call(
        calling(in_string(NULL_IN_STRING)), RESULT, meant=calling(NULL_IN_STRING)
    ),
    "padded tools": of_tools(PADDED_TOOLS),
    "bare tools": of_tools(json.dumps(SCHEMAS)),
    "flat tools": of_tools([{"type": "function"} | schema for schema in SCHEMAS]),
    "each tool in a string": of_tools([json.dumps(tool) for tool in TOOLS["tools"]]),
    "no tools": of_tools([], None),
    "no tools in a string": of_tools("[]", None),
    **{
        name: of_reasoning(ANSWERED | {name: THOUGHT})
        for name in ("reasoning_content", "reasoning", "thinking")
    },
    "reasoning beside an empty one": of_reasoning(
        ANSWERED | {"reasoning_content": "", "reasoning": THOUGHT}
    ),
    "reasoning as a part": of_reasoning(
        assistant([valued("reasoning", THOUGHT), valued("text", "At six.")])
    ),
    "thinking as a part": of_reasoning(
        assistant([{"type": "thinking", "thinking": THOUGHT, "text": None}, *parts("At six.")])
    ),
    "parts with value": Spelling([said("gpt", [valued("text", "At six.")])], [ANSWERED]),
    "parts that are strings": Spelling([assistant(["At six."])], [ANSWERED]),
    "documents": Spelling(
        [ANSWERED], [ANSWERED], {"documents": [DOCUMENT | {"url": None}]}, {"documents": [DOCUMENT]}
    ),
    "documents in a string": Spelling(
        [ANSWERED], [ANSWERED], {"documents": json.dumps([DOCUMENT])}, {"documents": [DOCUMENT]}
    ),
    "loss": of_mark("loss", False, True),
    "weight": of_mark("weight", 0, 1),
    "loss_weight": of_mark("loss_weight", 0.0, 1.0),
    "train": of_mark("train", False, None),
}

# Each makes a record of those turns and fields.
SHAPES = {
    "messages": lambda turns, more: {"messages": [ASKED, *turns], **more},
    "conversations": lambda turns, more: {"conversations": [ASKED, *turns], **more},
    "prompt+completion": lambda turns, more: {"prompt": [ASKED], "completion": turns, **more},
    "prompt": lambda turns, more: {"prompt": [ASKED, *turns, AGAIN], **more},
    "batch": lambda turns, more: {"body": {"messages": [ASKED, *turns, AGAIN], **more}},
}

BEGUN = assistant("High water is ")
CONTINUED = {"continue_final_message": True}
PREFILLED = {"messages": [ASKED, BEGUN], **CONTINUED}
ALPACA = {"instruction": "And low?", "history": [["High water?", "At six."]], "system": "Be brief."}
ALPACA_TURNS = [system("Be brief."), ASKED, ANSWERED, AGAIN]
READING = user("High water?\n\nIt is at six.")
IDS = [5, 6, 7, 8, 9]

# Whole records: as saved, and as meant.
RECORDS = {
    "prefilled messages": (PREFILLED, PREFILLED),
    "prefilled batch line": ({"body": PREFILLED | {"add_generation_prompt": False}}, PREFILLED),
    "prefilled prompt": ({"prompt": [ASKED, BEGUN]}, PREFILLED),
    "prefilled by a mark": ({"messages": [ASKED, BEGUN | {"prefix": True}]}, PREFILLED),
    "prefilled in parts": ({"prompt": [ASKED, assistant(parts(BEGUN["content"]))]}, PREFILLED),
    "prefilled ShareGPT": (
        {"conversations": [said("human", "High water?"), said("gpt", BEGUN["content"])]}
        | CONTINUED,
        PREFILLED,
    ),
    "prefilled Alpaca": (
        {"instruction": "High water?", "output": BEGUN["content"]} | CONTINUED,
        PREFILLED,
    ),
    "Alpaca with tools and documents": (
        ALPACA | {"output": "At six.", "tools": json.dumps(SCHEMAS), "documents": [DOCUMENT]},
        {"messages": [*ALPACA_TURNS, ANSWERED], "documents": [DOCUMENT], **TOOLS},
    ),
    "Alpaca with a message for output": (
        ALPACA | {"output": ANSWERED | {"reasoning": THOUGHT}},
        {"messages": [*ALPACA_TURNS, thinker("At six.", THOUGHT)]},
    ),
    "Dolly": (
        {"instruction": "High water?", "context": "It is at six.", "response": "At six."},
        {"messages": [READING, ANSWERED]},
    ),
    "Dolly without context": (
        {"instruction": "High water?", "context": "", "response": "At six."},
        {"messages": [ASKED, ANSWERED]},
    ),
    "Dolly without response": (
        {"instruction": "High water?", "context": "It is at six."},
        {"messages": [READING]},
    ),
    "a completion that repeats the prompt": (
        {"prompt": "And low?", "completion": [*ALPACA_TURNS, ANSWERED]},
        {"prompt": ALPACA_TURNS, "completion": [ANSWERED]},
    ),
    "completion_mask": (
        {"input_ids": IDS, "completion_mask": [0, 0, 0, 1, 1]},
        {"input_ids": IDS, "labels": [-100, -100, -100, 8, 9]},
    ),
    "both masks, labels and padding": (
        {
            "input_ids": [0, *IDS],
            "attention_mask": [0, 1, 1, 1, 1, 1],
            "labels": [-100, 5, 6, 7, 8, -100],
            "completion_mask": [0, 0, 0, 1, 1, 1],
            "assistant_masks": [False, False, True, False, True, True],
        },
        {"input_ids": IDS, "labels": [-100, -100, -100, 8, -100]},
    ),
}


def record_pairs():
    """By name, each record as it is saved and as it is meant."""
    pairs = dict(RECORDS)
    for name, spelling in SPELLINGS.items():
        for shape, make in SHAPES.items():
            saved = make(spelling.saved, spelling.saved_fields)
            make_meant = SHAPES["messages"] if shape == "conversations" else make
            pairs[f"{name}, as {shape}"] = saved, make_meant(spelling.meant, spelling.meant_fields)
    return pairs
