"""The templates that the installed trl package ships, each in a model folder of its own."""

import copy
import importlib.util
import json
import re
from datetime import datetime
from pathlib import Path
from unittest import mock

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import tokenization_utils_base
from transformers.utils import chat_template_utils

_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path for path in sorted(_FOLDER.glob("*.jinja"))}

_TAG = re.compile(r"<[|\uff5c][^<>\s'\"]+>|</?[a-z_]+\|?>|\[/?[A-Z_]+\]|<SPECIAL_\d+>")
_SPECIAL = re.compile(r"[|\uff5c[]|_of_|</assistant>")


def fixed_date():
    """While this is entered, Transformers' clock shows chat_probe's date."""
    clock = mock.Mock(now=lambda: datetime(2026, 3, 5, 7, 8, 9))
    return mock.patch.object(chat_template_utils, "datetime", clock)


def nulls_kept():
    """While this is entered, a template gets a message's nulls, which Transformers would drop.
    DeepSeek's print a call only beside a null content."""
    return mock.patch.object(tokenization_utils_base, "_normalize_chat_messages", list)


def with_reasoning_aliases(messages):
    """As Transformers hands them to a template. chat_probe passes on what it is given."""
    return chat_template_utils._alias_reasoning_fields(messages)


def write_model(folder, source):
    """A tokenizer of single bytes and of the template's tags, special where they look so."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tags = sorted(set(_TAG.findall(source)) - {"<s>", "</s>"})
    tokenizer.add_special_tokens(["<s>", "</s>", *filter(_SPECIAL.search, tags)])
    tokenizer.add_tokens([tag for tag in tags if not _SPECIAL.search(tag)])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(source)
    return folder


def jinja_text(source, variables):
    """What Transformers' Jinja makes of a template, or None if it fails.

    It gets a copy of the variables, since its `indent` changes a list before it fails.
    """
    try:
        with fixed_date():
            return chat_template_utils._compile_jinja_template(source).render(
                copy.deepcopy(variables)
            )
    except Exception:  # a template can raise any of Python's errors
        return None
