"""Copies of the bundled teacher, with its files as other people's models have them."""

import json
import shutil
from pathlib import Path

from support.harness import TEACHER


def edit_json(path, **members):
    """Sets members of a file, which may be absent. Python writes Infinity and NaN as such."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | members))


def copy_teacher(folder):
    return Path(shutil.copytree(TEACHER, folder))


def write_base_like_model(folder):
    """Only its tokenizer knows that <|im_end|> ends an answer."""
    model = copy_teacher(folder)
    edit_json(model / "config.json", eos_token_id=0)
    edit_json(model / "generation_config.json", eos_token_id=0)
    return model


def add_adapter(model):
    edit_json(model / "adapter_config.json", peft_type="LORA", r=8, target_modules=["q_proj"])
    return model
