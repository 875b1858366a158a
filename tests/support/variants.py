"""The configs of the tiny checkpoints: a variant for each family and feature.

After a change here or in random_weights.py, run tests/e2e/make_expected_logprobs.py.
"""

from dataclasses import dataclass

from support import gemma4, gpt_oss, hybrids, latent, mixtures, multimodal

EOS = 2
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "granite": "GraniteForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "olmo3": "Olmo3ForCausalLM",
    **gemma4.ARCHITECTURES,
    **mixtures.ARCHITECTURES,
}


@dataclass(frozen=True)
class Variant:
    family: str
    settings: dict  # what sets it apart in config.json
    heads: int = 4
    kv_heads: int = 2
    dtype: str = "bfloat16"
    files: int = 1
    fused: bool = False  # a layer's experts are in two tensors
    multimodal: bool = False
    scheme: str | None = None  # of fp8.SCHEMES


def _old_rope(theta, **scaling):
    return {"rope_theta": theta, "rope_scaling": scaling or None}


def _new_rope(theta, **scaling):
    return {"rope_parameters": {"rope_theta": theta, "rope_type": "default"} | scaling}


_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
_YARN_RAMP = {"rope_type": "yarn", "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}
_TIED = {"tie_word_embeddings": True}
_WINDOW = {"use_sliding_window": True, "sliding_window": 37}

_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 40}
_GEMMA = {"query_pre_attn_scalar": 12, "sliding_window": 37, "num_hidden_layers": 3} | _TIED
_GEMMA3_LINEAR = {"rope_type": "linear", "factor": 8.0}
# Transformers' default ids for these families lie past the tiny vocabulary.
_NO_PADDING = {"pad_token_id": None}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.17,
    "residual_multiplier": 2.2,
    "logits_scaling": 1.6,
    "rms_norm_eps": 0.5,
}
# Two shards cut every block of the MLP's middle, and four cut all.
_BLOCKS = {"hidden_size": 256, "head_dim": 32, "intermediate_size": 384}
_MROPE = _old_rope(5e4, rope_type="default", mrope_interleaved=True, mrope_section=[4, 2, 2])
_GROWING_QUERIES = _new_rope(
    1e3,
    rope_type="yarn",
    factor=16.0,
    original_max_position_embeddings=64,
    llama_4_scaling_beta=0.3,
)
_OLMO3 = {"num_hidden_layers": 4, "sliding_window": 37, "attention_bias": True} | _old_rope(
    5e5, rope_type="yarn", attention_factor=1.2, **_YARN
)

VARIANTS = {
    "llama2": Variant("llama", {"rms_norm_eps": 0.01}, kv_heads=4, dtype="float16"),
    "llama3": Variant("llama", _old_rope(5e5, **_LLAMA3) | _TIED),
    "llama3-new-spelling": Variant("llama", _new_rope(5e5, **_LLAMA3) | _TIED, files=3),
    "llama-biases": Variant(
        "llama", {"attention_bias": True, "mlp_bias": True}, kv_heads=1, dtype="float32"
    ),
    "llama-linear": Variant("llama", _old_rope(1e3, type="linear", factor=3.0), 9, 3),
    "llama-yarn": Variant(
        "llama", _new_rope(2e3, **_YARN, **_YARN_RAMP, mscale=2.0, mscale_all_dim=0.5), 5, 5
    ),
    "mistral": Variant("mistral", {"sliding_window": 70} | _old_rope(1e6), 8, 2, files=2),
    "mistral-no-window": Variant("mistral", {"sliding_window": None} | _new_rope(1e3)),
    "qwen2": Variant("qwen2", {"sliding_window": 37, "max_window_layers": 0} | _TIED, 14, 2),
    "qwen2-window": Variant("qwen2", _WINDOW | {"max_window_layers": 1}, 6, 2, dtype="float16"),
    "qwen2-layer-types": Variant(
        "qwen2", _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
    ),
    "qwen2-yarn": Variant("qwen2", _old_rope(1e3, type="yarn", **_YARN), 7, 1),
    "qwen3": Variant("qwen3", _old_rope(1e6) | _TIED, 8, 4),
    "qwen3-yarn": Variant(
        "qwen3",
        _new_rope(1e3, rope_type="yarn", attention_factor=1.3, **_YARN) | {"attention_bias": True},
        dtype="float32",
        files=4,
    ),
    "mixtral": Variant("mixtral", {"num_local_experts": 8, "num_experts_per_tok": 2}, files=2),
    "mixtral-fused": Variant(
        "mixtral", {"num_local_experts": 3, "sliding_window": 70}, 5, 1, "float16", fused=True
    ),
    "qwen3-moe": Variant("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}, 8, 2),
    "qwen3-moe-sparse": Variant(
        "qwen3_moe",
        _EXPERTS
        | _WINDOW
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        fused=True,
    ),
    "gemma2": Variant(
        "gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 25.0}
    ),
    "gemma3": Variant(
        "gemma3_text",
        _GEMMA
        | _old_rope(1e5, **_GEMMA3_LINEAR)
        | {"rope_local_base_freq": 300.0, "sliding_window_pattern": 3},
        kv_heads=1,
    ),
    "gemma3-new-spelling": Variant(
        "gemma3_text",
        _GEMMA
        | {
            "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
            "rope_parameters": {
                "full_attention": {"rope_theta": 1e5} | _GEMMA3_LINEAR,
                "sliding_attention": {"rope_theta": 300.0, "rope_type": "default"},
            },
            "final_logit_softcapping": 20.0,
        },
    ),
    "gemma3-multimodal": Variant(
        "gemma3_text",
        multimodal.GEMMA3_DEFAULTS
        | {"num_hidden_layers": 6, "sliding_window": 37, "rope_scaling": _GEMMA3_LINEAR},
        multimodal=True,
    ),
    "fp8-blocks": Variant(
        "qwen3_moe",
        _BLOCKS
        | {
            "num_experts": 3,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 384,
            "mlp_only_layers": [0],
        },
        8,
        4,
        scheme="blocks",
    ),
    "fp8-channels": Variant("qwen2", {}, 6, 2, scheme="channels"),
    "fp8-tensors": Variant("mixtral", {"num_local_experts": 4}, scheme="tensors"),
    "fp8-uneven-blocks": Variant(
        "qwen3_moe", _EXPERTS | {"moe_intermediate_size": 100}, fused=True, scheme="uneven-blocks"
    ),
    "fp8-modelopt": Variant("llama", {}, 8, 4, files=3, scheme="modelopt"),
    "smollm3": Variant(
        "smollm3",
        _old_rope(5e4)
        | _TIED
        | _NO_PADDING
        | _WINDOW
        | {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]},
    ),
    "granite": Variant("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "phi4": Variant("phi3", _old_rope(2.5e5) | _NO_PADDING, 8, 2),
    "phi4-mini": Variant(
        "phi3",
        _TIED
        | _NO_PADDING
        | {
            "partial_rotary_factor": 0.75,
            "max_position_embeddings": 8192,
            "original_max_position_embeddings": 1024,
            "sliding_window": 70,
        },
        6,
        2,
    ),
    "fp8-phi4": Variant("phi3", _NO_PADDING, scheme="uneven-blocks"),
    "gpt-oss": Variant("gpt_oss", gpt_oss.SETTINGS | gpt_oss.PACKED, 8, 2, files=2),
    "gpt-oss-16-bit": Variant("gpt_oss", gpt_oss.SETTINGS | {"intermediate_size": 104}, 6, 3),
    "qwen3.5": Variant("qwen3_5_text", hybrids.SETTINGS | hybrids.MROPE, multimodal=True),
    "qwen3.5-moe": Variant(
        "qwen3_5_moe_text",
        hybrids.SETTINGS | hybrids.MROPE | hybrids.EXPERTS | {"attention_bias": True},
        6,
        1,
        fused=True,
    ),
    "fp8-qwen3.5-moe": Variant(
        "qwen3_5_moe_text",
        hybrids.SETTINGS | hybrids.MROPE | hybrids.EXPERTS | {"moe_intermediate_size": 160},
        multimodal=True,
        scheme="qwen3.5",
    ),
    "fp8-qwen3-next": Variant(
        "qwen3_next",
        hybrids.SETTINGS | hybrids.EXPERTS | {"rope_theta": 1e5, "mlp_only_layers": [0]},
        scheme="uneven-blocks",
    ),
    "qwen2-moe": Variant("qwen2_moe", mixtures.QWEN2 | _WINDOW),
    "glm4.5": Variant("glm4_moe", mixtures.GLM, 6, 2),
    "fp8-glm4.5-air": Variant("glm4_moe", mixtures.GLM_AIR, scheme="channels"),
    "fp8-minimax-m2": Variant("minimax_m2", mixtures.MINIMAX, 6, 2, scheme="minimax"),
    "gemma4": Variant("gemma4_text", gemma4.DENSE, 8, 4, multimodal=True),
    "gemma4-moe": Variant("gemma4_text", gemma4.EXPERTS, 6, 3),
    "gemma4-unified": Variant("gemma4_unified_text", gemma4.UNIFIED, multimodal=True),
    "qwen3-vl": Variant("qwen3", _MROPE | _TIED, multimodal=True),
    "qwen3-vl-moe": Variant("qwen3_moe", _MROPE | _EXPERTS, fused=True, multimodal=True),
    "mistral3": Variant("mistral", {"sliding_window": None} | _old_rope(1e9), multimodal=True),
    "fp8-ministral3": Variant("ministral3", _GROWING_QUERIES, multimodal=True, scheme="static"),
    "olmo3": Variant("olmo3", _OLMO3, 6, 2),
    "fp8-deepseek-v3": Variant("deepseek_v3", latent.DEEPSEEK, 6, 6, files=2, scheme="deepseek"),
    "deepseek-plain-queries": Variant("deepseek_v3", latent.PLAIN_QUERIES, 4, 4, "float16"),
    "glm4.7-flash": Variant("glm4_moe_lite", latent.GLM_FLASH, 5, 5),
}
# The GPU back end has no kernels for the others.
GPU_VARIANTS = [name for name in VARIANTS if VARIANTS[name].family not in hybrids.FAMILIES]


def make_config(name, head_size=16):
    """Neither the MLP nor the vocabulary divides evenly among shards."""
    variant = VARIANTS[name]
    config = {
        "architectures": [ARCHITECTURES[variant.family]],
        "model_type": variant.family,
        "dtype" if "rope_parameters" in variant.settings else "torch_dtype": variant.dtype,
        "vocab_size": 261,
        "hidden_size": variant.heads * head_size,
        "intermediate_size": 104,
        "num_hidden_layers": 2,
        "num_attention_heads": variant.heads,
        "num_key_value_heads": variant.kv_heads,
        "hidden_act": "silu",
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    if variant.family.startswith(("qwen3", "gemma")):
        config |= {"head_dim": head_size, "hidden_size": 3 * head_size}
    if variant.family in ("gpt_oss", "ministral3"):
        config["head_dim"] = head_size
    config |= mixtures.head_settings(variant.family, head_size)
    config |= gemma4.head_settings(variant.family, head_size)
    if variant.family.startswith("gemma"):
        del config["hidden_act"]
        config["hidden_activation"] = "gelu_pytorch_tanh"
    if variant.family == "phi3" and "partial_rotary_factor" in variant.settings:
        pairs = int(head_size * variant.settings["partial_rotary_factor"]) // 2
        factors = {"short_factor": [1 + i / 8 for i in range(pairs)], "long_factor": [9.0] * pairs}
        config |= _old_rope(1e4, type="longrope", **factors)
    return config | variant.settings
