"""What is particular to the folders of GLM, DeepSeek and MiniMax-M2, and kin that we refuse."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.checkpoints import random_tokens, write_checkpoint
from support.harness import assert_same_rows, llmbatch, read_rows, write_jsonl
from support.model_folders import edit_json
from support.small_jobs import only_error


def score(name, variant, **keywords):
    model = write_checkpoint(name, variant, **keywords)
    rows = write_jsonl("in.jsonl", [{"input_ids": random_tokens(20)}])
    llmbatch("--model", model, "--device=cpu", "--store=float32", rows, "-o", f"{name}.out")
    return read_rows(f"{name}.out")


def refusal(model, *options):
    rows = write_jsonl("in.jsonl", [{"input_ids": [5, 6]}])
    return only_error(llmbatch("plan", "--model", model, *options, rows, status=2).stderr)


def with_layers(*layers):
    names = [f"model.layers.{layer}.eh_proj.weight" for layer in layers]
    return lambda tensors: tensors.update(dict.fromkeys(names, np.ones((4, 8))))


@pytest.mark.parametrize(
    ("variant", "settings", "layers"),
    [
        ("glm4.5", {"num_nextn_predict_layers": 1}, [3]),
        ("fp8-deepseek-v3", {"num_nextn_predict_layers": 1}, [3]),
        ("fp8-minimax-m2", {"num_mtp_modules": 3}, [2, 3, 4]),
    ],
)
def test_mtp_layers_are_skipped_and_no_others(variant, settings, layers):
    published = score("published", variant, edit=with_layers(*layers), **settings)
    assert_same_rows(published, score("plain", variant))
    longer = write_checkpoint("longer", variant, edit=with_layers(layers[-1] + 1), **settings)
    assert f"model.layers.{layers[-1] + 1}.eh_proj.weight has no place" in refusal(longer)


def test_minimax_as_transformers_has_it_in_memory():
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)

    settings = {"rotary_dim": None, "rope_parameters": {"partial_rotary_factor": 0.5}}
    renamed = score("renamed", "fp8-minimax-m2", edit=rename, **settings)
    assert_same_rows(renamed, score("published", "fp8-minimax-m2"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_group": 5}, "'n_group' must divide the 12 experts"),
        ({"n_group": 12}, "groups of two or more"),
        ({"n_group": 0}, "'n_group' must be"),
        ({"topk_group": 5}, "from 5 of 4 groups"),
        ({"n_group": 6, "topk_group": 1}, "cannot take 3 experts from 1 of 6 groups of 2"),
        ({"n_routed_experts": 0}, "the 0 experts"),
        ({"n_shared_experts": 0}, "shared_experts.down_proj.weight has no place"),
    ],
)
def test_a_router_that_cannot_be(settings, message):
    model = write_checkpoint("model", "glm4.5")
    edit_json(model / "config.json", **settings)
    assert message in refusal(model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"index_topk": 2048}, "sparse attention with an indexer (DSA)"),
        ({"scoring_func": "softmax"}, "'scoring_func' must be sigmoid"),
        ({"attention_bias": True}, "'attention_bias' is not supported"),
        ({"qk_rope_head_dim": 7}, "an even 'qk_rope_head_dim'"),
        ({"kv_lora_rank": 2**20}, "'kv_lora_rank' must be at most"),
        ({"v_head_dim": 40}, "kv_b_proj.weight is 320 x 50, but config.json makes it 300 x 50"),
        ({"mlp_layer_types": ["dense"]}, "dense or sparse for all 2 layers"),
        ({"mlp_layer_types": ["sparse"] * 2}, "layers.0.mlp.gate.weight is missing"),
    ],
)
def test_a_latent_model_that_cannot_be(settings, message):
    model = write_checkpoint("model", "glm4.7-flash")
    edit_json(model / "config.json", **settings)
    assert message in refusal(model)


def test_a_cache_of_latents_is_not_rounded_to_fp8():
    said = refusal(write_checkpoint("model", "glm4.7-flash"), "--kv-cache-dtype=fp8")
    assert "--kv-cache-dtype fp8 is not supported for latent attention" in said


INDEXER = "sparse attention with an indexer (DSA)"
INT4 = {"config_groups": {"group_0": {"weights": {"num_bits": 4, "type": "int"}}}}


@pytest.mark.parametrize(
    ("model_type", "settings", "needs"),
    [
        ("deepseek_v32", {"kv_lora_rank": 512, "index_topk": 2048}, INDEXER),
        ("glm_moe_dsa", {"index_topk": 2048}, INDEXER),
        (
            "kimi_k25",
            {"text_config": {"model_type": "kimi_k2", "quantization_config": INT4}},
            "a tiktoken tokenizer and INT4 weights",
        ),
        ("nemotron_h", {"mamba_num_heads": 64, "moe_latent_size": None}, "Mamba-2 layers"),
    ],
)
def test_a_refusal_says_what_the_model_needs(model_type, settings, needs):
    Path("config.json").write_text(json.dumps({"model_type": model_type} | settings))
    assert refusal(".").strip().endswith(f"'{model_type}') is not supported; it needs {needs}")
