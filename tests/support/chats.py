"""Conversations of every shape that templates tell apart, and the way to tools/chat_probe."""

import json
import tempfile
from pathlib import Path

from support import harness


def probe(requests):
    """The replies of chat_probe, one for each request."""
    with tempfile.TemporaryDirectory() as folder:
        path = harness.write_jsonl(Path(folder, "requests.jsonl"), requests)
        lines = harness.run([harness.tool("chat_probe"), path]).stdout.splitlines()
    assert len(lines) == len(requests)
    return [json.loads(line) for line in lines]


def answers(reply):
    """The texts of a reply's spans."""
    text = reply["text"].encode()
    return [text[start:end].decode() for start, end in reply["answers"]]


def covered(ranges):
    return {at for start, end in ranges for at in range(start, end)}


def marked_characters(reply):
    """Where a reply's spans are, counted as Python counts."""
    text = reply["text"].encode()
    return covered([len(text[:edge].decode()) for edge in edges] for edges in reply["answers"])


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def thinker(content, reasoning, **fields):
    """Templates look for reasoning under any of these names."""
    names = ("reasoning_content", "reasoning", "thinking")
    return assistant(content, **dict.fromkeys(names, reasoning), **fields)


def call(number, arguments):
    function = {"name": "tide", "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number, content):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call0000{number}", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


_PARAMETERS = {
    "port": {"type": "string", "description": 'A port\'s name, such as "Århus" <or> Cádiz & co.'},
    "unit": {"type": "string", "enum": ["m", "ft"], "default": "m", "description": "Of height"},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "From today"},
    "margin": {"type": ["number", "null"], "minimum": 1e-05, "nullable": True},
    "boat": {
        "type": "object",
        "description": "Whose draught counts",
        "properties": {"draught": {"type": "number"}, "Keel": {"type": "boolean"}},
        "required": ["draught"],
    },
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "High water.\nTimes are local.",
            "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["port"]},
        },
    },
    {
        "type": "function",
        "function": {
            "name": "now",
            "description": "The time",
            "parameters": {"type": "object", "properties": {}},
        },
    },
]
_ARGUMENTS = {
    "port": "Århus",
    "days": [0, 1],
    "margin": None,
    "boat": {"draught": 2.0, "Keel": True},
}
_ASKED = user("When is high water?")
_CALLS = [call(1, _ARGUMENTS), call(2, {"port": 'it\'s "here"\n'})]
_RESULTS = [result(1, "06:10"), result(2, '{"error": "no such port"}')]

CHATS = {
    "one round": [_ASKED, assistant("At six.")],
    "system": [system("Be brief."), _ASKED, assistant("At six.")],
    "rounds": [_ASKED, assistant("At six."), user("And low?"), assistant("At noon.")],
    "spaces": [
        system(" \n Be brief.\u00a0"),
        user("\u2003潮は? 🌊\t\n"),
        assistant("\n\n ß İ \x1f六時\r\n \n"),
        user(" "),
        assistant(" x "),
    ],
    "empty": [user(""), assistant(""), _ASKED, assistant("")],
    "echo": [user("assistant"), assistant("assistant"), user("<b>"), assistant("<b>")],
    "reasoning": [
        _ASKED,
        thinker("At six.", "The table says six."),
        user("And low?"),
        thinker("At noon.", "\nSix hours on.\n"),
    ],
    "inline reasoning": [
        _ASKED,
        assistant("<think>\nThe table says six.\n</think>\n\nAt six."),
        user("And low?"),
        assistant("<think>Six hours on.</think>At noon."),
    ],
    "parts": [
        system(parts("Be brief.")),
        user(parts("When is ", " high water?")),
        assistant(parts("At six.")),
        user(parts("And low?")),
        assistant(parts("At ", "noon.")),
    ],
    "image": [user([{"type": "image"}, *parts("Which port?")]), assistant(parts("Cádiz."))],
    "tool call": [_ASKED, assistant("", tool_calls=_CALLS[:1])],
    "tool result": [_ASKED, assistant("", tool_calls=_CALLS[:1]), _RESULTS[0], assistant("06:10.")],
    "tool rounds": [
        system("Use the tools."),
        _ASKED,
        thinker("Let me look.", "Two ports.", tool_calls=_CALLS),
        *_RESULTS,
        thinker("At 06:10.", "One failed."),
        user("Again?"),
        thinker("", "The same call.", tool_calls=_CALLS[:1]),
        _RESULTS[0],
        thinker("Still 06:10.", "No change."),
    ],
    "arguments as text": [
        _ASKED,
        assistant(None, tool_calls=[call(1, '{"port": "Århus"}'), call(2, "{}")]),
        *_RESULTS,
        assistant("06:10."),
    ],
    "result as data": [
        _ASKED,
        {"role": "assistant", "tool_calls": _CALLS[:1]},
        result(1, {"time": "06:10", "height": 1.5e16}),
        assistant("06:10."),
    ],
    "jinja in text": [user("{{ 1 + 1 }} {% if %}"), assistant("{{ bos_token }} {# #}")],
    "twice in a row": [_ASKED, user("Well?"), assistant("At six."), assistant("Or seven.")],
    "assistant first": [assistant("Ask me."), _ASKED, assistant("At six.")],
    "late system": [_ASKED, assistant("At six."), system("Be brief."), _ASKED, assistant("Six.")],
    "unknown role": [{"role": "harbour", "content": "Closed."}, _ASKED, assistant("At six.")],
    "no content": [{"role": "user"}, assistant(None)],
}
USES_TOOLS = {name for name, chat in CHATS.items() if any("tool_calls" in turn for turn in chat)}


def request(name, **variables):
    """Asks for the text and the answers of one of CHATS."""
    tools = TOOLS if name in USES_TOOLS else None
    return {"messages": CHATS[name], "tools": tools, "variables": variables, "answers": True}
