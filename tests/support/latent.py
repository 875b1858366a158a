"""What the tiny checkpoints need for the families with latent attention."""

ARCHITECTURES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
}
_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256, "beta_fast": 8}
# Two shards and four take whole experts. Both cut through the FP8 blocks of the queries.
DEEPSEEK = {
    "hidden_size": 160,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "q_lora_rank": 144,
    "rope_theta": 1e3,
    "rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 160,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_FEW_EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
# As Moonlight has it, but for RoPE's pairs.
PLAIN_QUERIES = _FEW_EXPERTS | {
    "first_k_dense_replace": 1,
    "q_lora_rank": None,
    "rope_interleave": False,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 2,
}
# Four shards take slices of the experts. The latents' norms must not take that epsilon.
GLM_FLASH = _FEW_EXPERTS | {"q_lora_rank": 48, "rope_theta": 1e5, "rms_norm_eps": 0.05}


def head_settings(family, head_size):
    """From a head size of 64 up, the published sizes, which are all that a GPU takes."""
    sizes = {"deepseek_v3": (128, 64, 128, 512), "glm4_moe_lite": (192, 64, 256, 512)}[family]
    if head_size < 64:
        sizes = {"deepseek_v3": (32, 16, 32, 136), "glm4_moe_lite": (20, 6, 44, 50)}[family]
    keys = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank")
    return dict(zip(keys, sizes, strict=True))


def attention_shapes(config):
    hidden, heads, rank = (config[k] for k in ("hidden_size", "num_attention_heads", "q_lora_rank"))
    key, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    value, latent = config["v_head_dim"], config["kv_lora_rank"]
    if rank:
        yield "self_attn.q_a_proj.weight", (rank, hidden)
        yield "self_attn.q_a_layernorm.weight", (rank,)
        yield "self_attn.q_b_proj.weight", (heads * (key + rotary), rank)
    else:
        yield "self_attn.q_proj.weight", (heads * (key + rotary), hidden)
    yield "self_attn.kv_a_proj_with_mqa.weight", (latent + rotary, hidden)
    yield "self_attn.kv_a_layernorm.weight", (latent,)
    yield "self_attn.kv_b_proj.weight", (heads * (key + value), latent)
    yield "self_attn.o_proj.weight", (hidden, heads * value)
