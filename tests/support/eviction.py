"""Rows that outgrow a small KV cache, and what a job's summary says of it."""

import re
from typing import NamedTuple

from support.checkpoints import random_tokens

LONGEST_ROW = 390
OPTIONS = ["--ignore-eos", "--temperature=1.5", f"--max-model-len={LONGEST_ROW}"]


def records(answer_tokens):
    """Half start with the same two blocks, and all end a few tokens before a block's edge."""
    stem = random_tokens(128)
    prompts = [stem * (seed % 2) + random_tokens(54 + seed, seed + 1) for seed in range(6)]
    return [{"prompt_token_ids": ids, "max_tokens": answer_tokens, "n": 2} for ids in prompts]


class Evictions(NamedTuple):
    count: int
    swapped: int
    rebuilt_tokens: int


def evictions(stderr):
    said = re.search(r"after (\S+) evictions?: (\S+) to the swap space, and (\S+) tokens", stderr)
    return Evictions(*(int(n.replace(",", "")) for n in said.groups()) if said else (0, 0, 0))


def cache_bytes(config, value_bytes, shards=1, tokens=LONGEST_ROW, *, fp8=False):
    """Room for one row of that length in every layer, and for the block that no row gets."""
    config = config.get("text_config", config)
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim", config["hidden_size"] // heads)
    kv_heads = -(-config["num_key_value_heads"] // shards)
    head_bytes = head_size + 2 if fp8 else head_size * value_bytes
    layers = config["num_hidden_layers"] - config.get("layer_types", []).count("linear_attention")
    block = 2 * 64 * kv_heads * head_bytes * layers
    if "kv_lora_rank" in config:
        entry = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        block = 64 * -(-entry // 32) * 32 * value_bytes * layers
    return (-(-tokens // 64) + 1) * block
