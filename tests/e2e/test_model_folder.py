"""What a model's folder may hold beside the files that a job needs."""

import math
from pathlib import Path

import pytest

from support.harness import TEACHER, assert_same_output, llmbatch, write_jsonl
from support.model_folders import copy_teacher, edit_json
from support.small_jobs import only_error


@pytest.fixture
def rows():
    return write_jsonl("rows.jsonl", [{"instruction": "Count.", "output": "One, two."}])


def job(model, *arguments, **options):
    return llmbatch("--model", model, "--device", "cpu", *arguments, **options)


def test_infinity_and_nan_in_unused_settings_change_nothing(rows):
    model = copy_teacher("model")
    odd = {"limits": [0.0, math.inf, -math.inf, {"x": math.nan}], "note": 'a \\" NaN \\'}
    names = ["config", "generation_config", "tokenizer_config", "special_tokens_map"]
    for name in [*names, "hf_quant_config"]:
        edit_json(model / f"{name}.json", **odd)
    edit_json(model / "tokenizer_config.json", model_max_length=math.inf)
    template = model / "chat_template.jinja"
    edit_json(model / "chat_template.json", chat_template=template.read_text(), **odd)
    template.unlink()
    job(model, rows, "-o", "odd")
    job(TEACHER, rows, "-o", "plain")
    assert_same_output("odd", "plain")


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("key", ["rms_norm_eps", "max_position_embeddings", "eos_token_id"])
def test_they_are_refused_by_name_in_a_setting_that_is_used(rows, key, value):
    edit_json(copy_teacher("model") / "config.json", **{key: value})
    assert key in only_error(job("model", rows, status=2).stderr)


def test_they_do_not_hide_that_an_architecture_is_not_supported(rows):
    Path("model").mkdir()
    edit_json(Path("model/config.json"), architectures=["MambaForCausalLM"], limit=[0, math.inf])
    refusal = llmbatch("plan", "--model", "model", rows, status=2).stderr
    assert "MambaForCausalLM" in refusal and "not supported" in refusal
