"""Models at sizes that a GPU takes: the tiny variants, and a few layers of published ones."""

import json

from gpu_jobs import DRY_RUN
from support import hybrids
from support.checkpoints import write_checkpoint
from support.gpt_oss import PACKED
from support.variants import VARIANTS

DUMMY = "--load-format=dummy"
_KEYS = "model_type hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
_SIZES = {
    "Llama-3-8B": ("llama", 4096, 14336, 32, 8, 128),
    "Llama-3.1-70B": ("llama", 8192, 28672, 64, 8, 128),
    "Qwen3-30B-A3B": ("qwen3_moe", 2048, 6144, 32, 4, 128),
    "Qwen3.5-27B": ("qwen3_5_text", 5120, 17408, 24, 4, 256),
    "DeepSeek-R1": ("deepseek_v3", 7168, 18432, 128, 128, 64),
    "Gemma-2-9B": ("gemma2", 3584, 14336, 16, 8, 256),
    "Gemma-4-26B-A4B": ("gemma4_text", 2816, 2112, 16, 8, 256),
    "gpt-oss-20b": ("gpt_oss", 2880, 2880, 64, 8, 64),
}
_SETTINGS = {
    "gpt-oss-20b": {"vocab_size": 201088, "num_local_experts": 32, "sliding_window": 100} | PACKED,
    "Qwen3-30B-A3B": {
        "vocab_size": 151936,
        "num_experts": 16 if DRY_RUN else 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 128 if DRY_RUN else 768,
        "norm_topk_prob": True,
    },
    "Qwen3.5-27B": {
        "vocab_size": 32000,
        "linear_num_key_heads": 1 if DRY_RUN else 16,
        "linear_num_value_heads": 3 if DRY_RUN else 48,
    },
    # With an eighth of its experts.
    "DeepSeek-R1": {
        "vocab_size": 32000,
        "first_k_dense_replace": 1,
        "n_routed_experts": 32,
        "moe_intermediate_size": 128 if DRY_RUN else 2048,
        "q_lora_rank": 128 if DRY_RUN else 1536,
    },
    # The window is narrower than the published one, so that short rows outgrow it.
    "Gemma-2-9B": {"vocab_size": 256000, "sliding_window": 100},
    "Gemma-4-26B-A4B": {
        "vocab_size": 262144,
        "sliding_window": 100,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 16 if DRY_RUN else 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 128 if DRY_RUN else 704,
    },
}
TINY = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "head_dim": 64,
    "vocab_size": 1500,
}


def write_variant(folder, name, head_size):
    variant, settings = VARIANTS[name], {}
    if variant.family in hybrids.FAMILIES:
        settings = hybrids.GPU_SIZES
    elif variant.scheme == "blocks":
        settings = {"head_dim": head_size}
    elif variant.scheme == "deepseek":
        # As below; and the blocks of a latent that is no multiple of 32 would be widened.
        settings = {"n_group": 1, "topk_group": 1, "q_lora_rank": 160}
        # FP8 makes every choice a near tie, and routing.py tries each exchange of two experts.
        settings |= {"num_hidden_layers": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}
    elif variant.family == "glm4_moe":
        # routing.py cannot follow a near tie between groups. test_gemm.c has groups.
        settings = {"n_group": 1, "topk_group": 1}
    elif variant.family == "minimax_m2":
        # Transformers 5.17 ignores rotary_dim.
        settings = {"partial_rotary_factor": 0.5}
    elif variant.family.startswith("gemma4"):
        settings = {"hidden_size": 64}
    elif variant.family.startswith("gemma"):
        # Any wider, it would only repeat its last token, and every error would hide in the tail.
        settings = {"hidden_size": 64, "query_pre_attn_scalar": head_size * 3 // 4}
    return write_checkpoint(folder, name, head_size=head_size, **settings)


def write_shape(folder, name, layers=2, **settings):
    """Only a config.json, for a job with DUMMY."""
    config = dict(zip(_KEYS.split(), _SIZES[name], strict=True)) | {
        "num_hidden_layers": layers,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
        "dtype": "bfloat16",
        "eos_token_id": None,
    }
    config |= _SETTINGS.get(name, {}) | (TINY if DRY_RUN else {}) | settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder
