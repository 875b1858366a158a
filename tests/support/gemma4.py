"""What the tiny checkpoints need for Gemma 4, with the publishers' names."""

ARCHITECTURES = {
    "gemma4_text": "Gemma4ForCausalLM",
    "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
}
_COMMON = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 37,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 30.0,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e3,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
# With four local KV heads, two global layers' blocks fit in a local one's on one shard. On four
# shards it is the other way round.
DENSE = _COMMON | {"hidden_size_per_layer_input": 0, "num_global_key_value_heads": 1}
EXPERTS = DENSE | {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
    "attention_bias": True,
}
# Its last layer is global whatever the list says, and without attention_k_eq_v has a v_proj.
UNIFIED = _COMMON | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention"] * 2,
    "attention_k_eq_v": False,
    "num_global_key_value_heads": 1,
}


def head_settings(family, head_size):
    return {"global_head_dim": 2 * head_size} if family in ARCHITECTURES else {}


def _attention_shapes(config, layer):
    is_last = layer == config["num_hidden_layers"] - 1
    is_global = is_last or config["layer_types"][layer] == "full_attention"
    lacks_values = is_global and config["attention_k_eq_v"]
    head = config["global_head_dim" if is_global else "head_dim"]
    keys = head * config["num_global_key_value_heads" if lacks_values else "num_key_value_heads"]
    hidden, queries = config["hidden_size"], head * config["num_attention_heads"]
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "o": (hidden, queries)}
    for letter, shape in (shapes if lacks_values else shapes | {"v": (keys, hidden)}).items():
        yield f"self_attn.{letter}_proj.weight", shape
        if config.get("attention_bias"):
            yield f"self_attn.{letter}_proj.bias", shape[:1]
    yield "self_attn.q_norm.weight", (head,)
    yield "self_attn.k_norm.weight", (head,)


def layer_shapes(config, layer):
    hidden, width = config["hidden_size"], config["intermediate_size"]
    yield from _attention_shapes(config, layer)
    yield "mlp.gate_proj.weight", (width, hidden)
    yield "mlp.up_proj.weight", (width, hidden)
    yield "mlp.down_proj.weight", (hidden, width)
    yield "layer_scalar", (1,)
    for place in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        yield f"{place}_layernorm.weight", (hidden,)
    if config.get("enable_moe_block"):
        count, width = config["num_experts"], config["moe_intermediate_size"]
        yield "router.proj.weight", (count, hidden)
        yield "router.scale", (hidden,)
        yield "router.per_expert_scale", (count,)
        yield "experts.gate_up_proj", (count, 2 * width, hidden)
        yield "experts.down_proj", (count, hidden, width)
        yield "post_feedforward_layernorm_1.weight", (hidden,)
        yield "pre_feedforward_layernorm_2.weight", (hidden,)
        yield "post_feedforward_layernorm_2.weight", (hidden,)


def own_weight(name, noise):
    """Of a tensor that is no matrix and no bias, or else None."""
    if noise.ndim > 1 or name.endswith("bias"):
        return None
    gain = 1
    if name.endswith("layer_scalar"):
        gain = 0.7
    elif name.endswith("router.scale"):
        gain = noise.size**0.5
    elif name.endswith("q_norm.weight"):
        gain = noise.size**-0.5  # nothing else scales the scores
    elif ".post_" in name:
        gain = 4  # or the scaled, tied embeddings would only repeat the last token
    return gain * (1 + 0.3 * noise)
