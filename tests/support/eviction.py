"""Rows that outgrow a small KV cache, and what a job's summary says of it."""

import re
from typing import NamedTuple

from support.checkpoints import random_tokens

LONGEST_ROW, STATES = 390, 3
# An eviction that frees a recurrent state lasts longer, so such rows must grow by this much more.
RECURRENT_GROWTH = 512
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


def _state_bytes(config, shards):
    """Of a layer in the largest shard: matrices, three past inputs and three deferred updates."""
    key, value = config["linear_key_head_dim"], config["linear_value_head_dim"]
    key_heads = -(-config["linear_num_key_heads"] // shards)
    value_heads = key_heads * config["linear_num_value_heads"] // config["linear_num_key_heads"]
    inputs = 2 * key_heads * key + value_heads * value
    return 4 * (value_heads * (key * value + 1 + 3 * (1 + key + value)) + 3 * inputs)


def cache_bytes(config, value_bytes, shards=1, tokens=LONGEST_ROW, *, fp8=False):
    """Room for one row of that length in every layer, for the block that no row gets, and for the
    recurrent states of a few rows, since one that runs alone is never evicted."""
    config = config.get("text_config", config)
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim", config["hidden_size"] // heads)
    kv_heads = -(-config["num_key_value_heads"] // shards)
    head_bytes = head_size + 2 if fp8 else head_size * value_bytes
    recurrent = config.get("layer_types", []).count("linear_attention")
    layers = config["num_hidden_layers"] - recurrent
    block = 2 * 64 * kv_heads * head_bytes * layers
    if "kv_lora_rank" in config:
        entry = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        block = 64 * -(-entry // 32) * 32 * value_bytes * layers
    blocks = -(-tokens // 64) + 1
    if recurrent:
        blocks += STATES * -(-recurrent * _state_bytes(config, shards) // block)
    return blocks * block
