"""The template language against Jinja itself, set up by Transformers."""

import sys
import unicodedata

import pytest

from chat_models import jinja_text
from support import chats
from support.template_snippets import VARIABLES, WRITTEN, random_snippets


def differences(sources, variables):
    """Where the texts differ or only one side fails, as (source, ours, Jinja's)."""
    replies = chats.probe([{"source": source, "variables": variables} for source in sources])
    outcomes = zip(sources, replies, (jinja_text(s, variables) for s in sources), strict=True)
    return [outcome for outcome in outcomes if outcome[1].get("text") != outcome[2]]


def test_written_snippets():
    assert differences(WRITTEN, VARIABLES) == []


def test_random_snippets():
    found = differences(random_snippets(seed=0, count=5000), VARIABLES)
    assert [case for case in found if "not supported" not in case[1].get("error", "")] == []
    assert len(found) < 25


@pytest.mark.parametrize(
    "expression",
    ["c.upper()", "c.lower()", "c.title()", "[c]", "c.strip()", "c.splitlines()", "c|tojson(true)"],
)
def test_every_character(expression):
    """Those that Python knows; utf8proc must know them too."""
    known = (chr(code) for code in range(sys.maxunicode + 1))
    characters = [c for c in known if unicodedata.category(c) not in ("Cn", "Cs", "Co")]
    source = f"{{% for c in characters %}}{{{{ {expression} }}}} {{% endfor %}}"
    [reply] = chats.probe([{"source": source, "variables": {"characters": characters}}])
    expected = jinja_text(source, {"characters": characters})
    pairs = zip(reply["text"].split(" "), expected.split(" "), strict=True)
    assert [pair for pair in pairs if pair[0] != pair[1]] == []
