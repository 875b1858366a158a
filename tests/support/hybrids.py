"""What the tiny checkpoints need for the families with Gated DeltaNet layers."""

FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
# Five key heads divide evenly among no number of shards that the tests use.
SETTINGS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 5,
    "linear_num_value_heads": 10,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "linear_conv_kernel_dim": 4,
}
GPU_SIZES = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    }
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 100,
    "shared_expert_intermediate_size": 136,
}


def long_row_settings(length):
    """With one head, the reference's attention takes a gigabyte. Every token takes every expert,
    since following each near tie would take a pass over the row."""

    def remember_for_long(tensors):
        for name in tensors:
            if name.endswith("A_log"):
                tensors[name] -= 4

    return {
        "edit": remember_for_long,
        "max_position_embeddings": length,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_experts_per_tok": EXPERTS["num_experts"],
    }


def is_linear(config, layer):
    return config["layer_types"][layer] == "linear_attention"


def linear_layer_shapes(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * config["linear_value_head_dim"]
    if config["model_type"] == "qwen3_next":
        inputs = {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads}
    else:
        inputs = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    for name, rows in inputs.items():
        yield f"linear_attn.in_proj_{name}.weight", (rows, hidden)
    yield "linear_attn.conv1d.weight", (2 * keys + values, 1, config["linear_conv_kernel_dim"])
    yield "linear_attn.A_log", (heads,)
    yield "linear_attn.dt_bias", (heads,)
    yield "linear_attn.norm.weight", (config["linear_value_head_dim"],)
    yield "linear_attn.out_proj.weight", (hidden, values)


def shared_expert_shapes(config):
    hidden, width = config["hidden_size"], config["shared_expert_intermediate_size"]
    yield "mlp.shared_expert_gate.weight", (1, hidden)
    yield "mlp.shared_expert.gate_proj.weight", (width, hidden)
    yield "mlp.shared_expert.up_proj.weight", (width, hidden)
    yield "mlp.shared_expert.down_proj.weight", (hidden, width)
