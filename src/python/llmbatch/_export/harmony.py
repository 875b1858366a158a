"""gpt-oss's answers, whose channels its chat template takes only as fields of a message."""

import json
import re

from .._part import Row

_TEXT = r"(?:(?!<\|(?:channel|message|start|end)\|>).)*"
_START = re.compile(r"(?: to=\S+?)?<\|channel\|>")
# The recipient of a call may stand before its channel or after it.
_TURN = re.compile(
    rf"""
    (?: <\|channel\|>analysis<\|message\|> (?P<thinking>{_TEXT}) <\|end\|><\|start\|>assistant )?
    (?: <\|channel\|>final<\|message\|> (?P<content>{_TEXT})
      | (?: \ to=functions\.(?P<before>[^\s<]+) <\|channel\|>commentary
          | <\|channel\|>commentary\ to=functions\.(?P<after>[^\s<]+) )
        \ ? (?: (?:<\|constrain\|>)? json )? <\|message\|> (?P<arguments>{_TEXT}) )
    """,
    re.VERBOSE | re.DOTALL,
)


def has_channels(answer: str) -> bool:
    return _START.match(answer) is not None


def as_message(answer: str) -> Row | None:
    """None unless it is at most one analysis, and then the final text or a function's call."""
    turn = _TURN.fullmatch(answer)
    if turn is None:
        return None
    fields = {key: turn[key] for key in ("thinking", "content") if turn[key] is not None}
    if turn["arguments"] is not None:
        try:
            arguments = json.loads(turn["arguments"])
            json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            return None
        function = {"name": turn["before"] or turn["after"], "arguments": arguments}
        fields["tool_calls"] = [{"type": "function", "function": function}]
    return {"role": "assistant"} | fields
