"""--lora, with adapters that PEFT saved and logprobs that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from llmbatch import Dataset
from support.accuracy import Expected, assert_accurate
from support.adapters import EXPECTED, STORED, arguments, score, write_base, write_stored_adapter
from support.checkpoints import EOS, FIRST_BYTE, write_checkpoint, write_safetensors
from support.harness import assert_same_rows, llmbatch, write_jsonl
from support.model_folders import edit_json
from support.small_jobs import only_error

QKV = "base_model.model.model.layers.0.self_attn.qkv_proj"


@pytest.fixture
def base():
    write_stored_adapter("lora", "fused")
    return write_base("base", "fused")


def refusal(model, *options):
    return only_error(llmbatch(*arguments(model, "-o", "scored", *options), status=2).stderr)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("case", STORED)
def test_logprobs_match_peft(case, shards):
    with np.load(EXPECTED) as arrays:
        expected = Expected(*(arrays[f"{case}/{field}"] for field in Expected._fields))
    adapter = write_stored_adapter("lora", case)
    assert_accurate(*score(write_base("base", case), "--lora", adapter, shards=shards), expected)


@pytest.mark.parametrize("quantization", ["--quantization=auto", "--quantization=fp8"])
def test_bits_depend_neither_on_the_threads_nor_on_where_the_adapter_lies(base, quantization):
    rows = score(base, "--lora=lora", "--threads=1", quantization)
    write_stored_adapter(base, "fused")
    assert_same_rows(score(base, "--threads=3", quantization), rows)


def test_a_template_and_a_tokenizer_beside_the_adapter_are_used(base):
    chat = [{"role": "user", "content": "a"}]

    def special_tokens(*options):
        job = ["--model", base, write_jsonl("in.jsonl", [{"prompt": chat}])]
        done = llmbatch("tokenize", *job, *options)
        ids = json.loads(done.stdout)["input_ids"]
        return [token if token < FIRST_BYTE else None for token in ids], done.stderr

    own, _ = special_tokens()
    assert special_tokens("--lora=lora")[0] == own
    Path("lora/chat_template.jinja").write_text("{{ eos_token }}{{ messages[0].content }}")
    assert special_tokens("--lora=lora")[0] == [EOS, None]
    assert special_tokens("--lora=lora", "--chat-template", base / "chat_template.jinja")[0] == own

    edit_json(Path(shutil.copy(base / "tokenizer_config.json", "lora")), eos_token="<|endoftext|>")
    tokens, said = special_tokens("--lora=lora")
    assert tokens == [EOS, None] and "no tokenizer.json" in said
    score(base, "--lora=lora")
    shutil.copy(base / "tokenizer.json", "lora")
    tokens, said = special_tokens("--lora=lora")
    assert tokens == [0, None] and "the one beside the adapter" in said
    assert "tokenizer differs" in refusal(base, "--lora=lora")
    Path("lora/chat_template.jinja").unlink()
    assert special_tokens("--lora=lora")[0] == own


def test_the_adapter_is_part_of_the_identity(base):
    score(base)
    assert "adapter" not in json.loads(Path("scored/manifest.json").read_text())["model"]
    assert "LoRA adapter differs" in refusal(base, "--lora=lora")
    rows = score(base, "--lora=lora")
    assert len(Dataset("scored")) == len(rows)
    assert "with a LoRA adapter" in llmbatch("status", "scored").stdout
    assert "LoRA adapter differs" in refusal(base)
    edit_json(Path("lora/adapter_config.json"), lora_alpha=6)
    assert "LoRA adapter differs" in refusal(base, "--lora=lora")
    edit_json(write_stored_adapter(base, "fused") / "adapter_config.json", lora_dropout=0.1)
    llmbatch(*arguments(base, "-o", "scored"))
    llmbatch(*arguments(base, "-o", "scored", "--lora", base.resolve()))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "'use_dora' is not supported"),
        ({"peft_type": "IA3"}, "'IA3' is not supported"),
        ({"init_lora_weights": "pissa_niter_4"}, "'pissa_niter_4' is not supported"),
        ({"layer_replication": [[0, 1], [0, 2]]}, "'layer_replication' is not supported"),
        ({"alpha_pattern": {"qkv_proj": "8"}}, "'qkv_proj' must be a positive number"),
        ({"r": 4}, "qkv_proj.lora_A.weight is not 4 x 128"),
    ],
)
def test_settings_that_cannot_be_merged_are_refused_by_name(base, settings, cause):
    edit_json(Path("lora/adapter_config.json"), **settings)
    assert cause in refusal(base, "--lora=lora")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"{QKV}.lora_A.weight", "lacks the other of its pair"),
        (f"{QKV}.lora_B.bias", "has no place"),
        ("base_model.model.score.weight", "has no place"),
        ("base_model.model.lm_head.weight", "is 3 x 128, but config.json makes it 261 x 128"),
    ],
)
def test_tensors_that_cannot_be_merged_are_refused_by_name(base, name, cause):
    write_safetensors(Path("lora/adapter_model.safetensors"), {name: np.ones((3, 128))}, "float16")
    assert f"{name} {cause}" in refusal(base, "--lora=lora")


def test_models_that_cannot_take_the_adapter_are_refused(base):
    assert "FP8 checkpoint" in refusal(write_checkpoint("fp8", "fp8-phi4"), "--lora=lora")
    assert "--load-format dummy" in refusal(base, "--lora=lora", "--load-format=dummy")
    assert "absent/adapter_config.json" in refusal(base, "--lora=absent")
    edit_json(Path("lora/adapter_config.json"), base_model_name_or_path="microsoft/phi-4")
    assert "give --model microsoft/phi-4 --lora lora" in refusal("lora")
    assert "Only one can be applied" in refusal(write_stored_adapter(base, "fused"), "--lora=lora")
    assert not Path("scored").exists()
