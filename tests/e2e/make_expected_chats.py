"""Writes expected/chats.json.gz from Transformers, for test_chat_rendering.py.

usage: PYTHONPATH=tests:tests/reference python tests/e2e/make_expected_chats.py
"""

import gzip
import json

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

import test_chat_rendering as test
from chat_models import fixed_date, jinja_text
from support import chats, template_snippets


def rendering(source, name):
    request = chats.request(name)
    try:
        with fixed_date():
            [text], [marks] = render_jinja_template(
                [request["messages"]],
                tools=request["tools"],
                chat_template=source,
                return_assistant_tokens_mask=True,
                eos_token="<|im_end|>",
            )
    except (jinja2.TemplateError, TypeError):
        return None
    return {"text": text, "marks": marks}


def main():
    expected = {
        "snippets": {s: jinja_text(s, template_snippets.VARIABLES) for s in test.SNIPPETS},
        "templates": {
            path.stem: {name: rendering(path.read_text(), name) for name in chats.CHATS}
            for path in test.TEMPLATES
        },
    }
    test.EXPECTED.write_bytes(gzip.compress(json.dumps(expected).encode(), mtime=0))


if __name__ == "__main__":
    main()
