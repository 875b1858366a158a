"""What the tiny checkpoints need for GLM, DeepSeek, MiniMax-M2 and Qwen2-MoE."""

from support import fp8, hybrids, latent

ARCHITECTURES = {
    "glm4_moe": "Glm4MoeForCausalLM",
    "minimax_m2": "MiniMaxM2ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    **latent.ARCHITECTURES,
}
_GLM = {"num_experts_per_tok": 3, "attention_bias": True, "rope_theta": 1e5}
GLM = _GLM | {
    "num_hidden_layers": 3,
    "use_qk_norm": True,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 40,
    "n_shared_experts": 2,
}
GLM_AIR = _GLM | {"n_routed_experts": 6, "moe_intermediate_size": 100, "norm_topk_prob": False}
MINIMAX = {"hidden_size": 160, "intermediate_size": 160, "num_local_experts": 6}
MINIMAX |= {"num_experts_per_tok": 2, "rope_theta": 5e4}
QWEN2 = hybrids.EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1], "max_window_layers": 2}


def head_settings(family, head_size):
    if family in latent.ARCHITECTURES:
        return latent.head_settings(family, head_size)
    if family == "minimax_m2":
        return {"head_dim": head_size, "rotary_dim": head_size // 2}
    return {"head_dim": head_size, "hidden_size": 3 * head_size} if family == "glm4_moe" else {}


def _mlp_shapes(module, hidden, width, names=("gate_proj", "up_proj", "down_proj")):
    for name, shape in zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True):
        yield f"{module}.{name}.weight", shape


def _routed_shapes(module, count, hidden, *expert):
    yield f"{module}.gate.weight", (count, hidden)
    for index in range(count):
        yield from _mlp_shapes(f"{module}.experts.{index}", hidden, *expert)


def _feed_forward_shapes(config, layer):
    family, hidden = config["model_type"], config["hidden_size"]
    width = config.get("moe_intermediate_size", config["intermediate_size"])
    if family == "minimax_m2":
        count = config["num_local_experts"]
        yield from _routed_shapes("block_sparse_moe", count, hidden, width, ("w1", "w3", "w2"))
        yield "block_sparse_moe.e_score_correction_bias", (count,)
    elif "n_routed_experts" in config and layer >= config.get("first_k_dense_replace", 1):
        count, shared = config["n_routed_experts"], config.get("n_shared_experts", 1)
        yield from _routed_shapes("mlp", count, hidden, width)
        yield "mlp.gate.e_score_correction_bias", (count,)
        yield from _mlp_shapes("mlp.shared_experts", hidden, shared * width)
    elif family == "qwen2_moe" and layer not in config["mlp_only_layers"]:
        yield from _routed_shapes("mlp", config["num_experts"], hidden, width)
        yield from hybrids.shared_expert_shapes(config)
    else:
        yield from _mlp_shapes("mlp", hidden, config["intermediate_size"])


def _attention_shapes(config):
    family, hidden = config["model_type"], config["hidden_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    for letter, rows in zip("qkv", (queries, keys, keys), strict=True):
        yield f"self_attn.{letter}_proj.weight", (rows, hidden)
        if config.get("attention_bias") or family == "qwen2_moe":
            yield f"self_attn.{letter}_proj.bias", (rows,)
        if letter != "v" and (config.get("use_qk_norm") or family == "minimax_m2"):
            yield f"self_attn.{letter}_norm.weight", (rows if family == "minimax_m2" else head,)
    yield "self_attn.o_proj.weight", (hidden, queries)


def layer_shapes(config, layer):
    hidden = config["hidden_size"]
    is_latent = config["model_type"] in latent.ARCHITECTURES
    yield from latent.attention_shapes(config) if is_latent else _attention_shapes(config)
    yield "input_layernorm.weight", (hidden,)
    yield "post_attention_layernorm.weight", (hidden,)
    yield from _feed_forward_shapes(config, layer)


def store_correction_biases(tensors):
    """As float32, and small enough to leave the router a say. GLM's lie far from 0, where 16 bits
    would choose other experts."""
    for name, values in tensors.items():
        if name.endswith("e_score_correction_bias"):
            tensors[name] = fp8.Stored("float32", values / 5 + 8 * (".mlp." in name))
