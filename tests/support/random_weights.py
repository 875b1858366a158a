"""A config's tensors, by their published names, made from a seed with NumPy alone.

The weights are large enough that attention is sharp and every setting moves the logprobs.
"""

import zlib

import numpy as np

from support import gemma4, gpt_oss, hybrids, mixtures


def _expert_shapes(config, fused):
    count = config.get("num_experts") or config["num_local_experts"]
    hidden = config["hidden_size"]
    size = config.get("moe_intermediate_size", config["intermediate_size"])
    as_mixtral = config["model_type"] == "mixtral" and not fused
    module = "block_sparse_moe" if as_mixtral else "mlp"
    yield f"{module}.gate.weight", (count, hidden)
    if fused:
        yield "mlp.experts.gate_up_proj", (count, 2 * size, hidden)
        yield "mlp.experts.down_proj", (count, hidden, size)
        return
    names = ["w1", "w3", "w2"] if as_mixtral else ["gate_proj", "up_proj", "down_proj"]
    for expert in range(count):
        for name, shape in zip(
            names, [(size, hidden), (size, hidden), (hidden, size)], strict=True
        ):
            yield f"{module}.experts.{expert}.{name}.weight", shape


def _layer_shapes(config, layer, fused):
    if config["model_type"] in mixtures.ARCHITECTURES:
        yield from mixtures.layer_shapes(config, layer)
        return
    if config["model_type"] in gemma4.ARCHITECTURES:
        yield from gemma4.layer_shapes(config, layer)
        return
    family, hidden, mlp = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or family == "qwen2"
    has_experts = (
        family in ("mixtral", "qwen3_moe", "qwen3_5_moe_text", "qwen3_next")
        and (layer + 1) % config.get("decoder_sparse_step", 1) == 0
        and layer not in config.get("mlp_only_layers", [])
    )
    projections = [
        ("self_attn.q_proj", (queries, hidden), qkv_bias),
        ("self_attn.k_proj", (keys, hidden), qkv_bias),
        ("self_attn.v_proj", (keys, hidden), qkv_bias),
        ("self_attn.o_proj", (hidden, queries), attention_bias),
        ("mlp.gate_proj", (mlp, hidden), mlp_bias),
        ("mlp.up_proj", (mlp, hidden), mlp_bias),
        ("mlp.down_proj", (hidden, mlp), mlp_bias),
    ][: 4 if has_experts else None]
    if family == "phi3":
        projections[4:6] = [("mlp.gate_up_proj", (2 * mlp, hidden), False)]
        projections[:3] = [("self_attn.qkv_proj", (queries + 2 * keys, hidden), False)]
    if family == "gpt_oss":
        del projections[4:]
        yield from gpt_oss.own_shapes(config)
    is_linear = family in hybrids.FAMILIES and hybrids.is_linear(config, layer)
    if is_linear:
        del projections[:4]
        yield from hybrids.linear_layer_shapes(config)
    elif family in hybrids.FAMILIES:
        projections[0] = ("self_attn.q_proj", (2 * queries, hidden), qkv_bias)
    if has_experts and family in hybrids.FAMILIES:
        yield from hybrids.shared_expert_shapes(config)
    for name, shape, has_bias in projections:
        yield f"{name}.weight", shape
        if has_bias:
            yield f"{name}.bias", shape[:1]
    if has_experts:
        yield from _expert_shapes(config, fused)
    yield "post_attention_layernorm.weight", (hidden,)
    if family == "olmo3":
        yield "post_feedforward_layernorm.weight", (hidden,)
        yield "self_attn.q_norm.weight", (queries,)
        yield "self_attn.k_norm.weight", (keys,)
        return
    yield "input_layernorm.weight", (hidden,)
    if family.startswith("gemma"):
        yield "pre_feedforward_layernorm.weight", (hidden,)
        yield "post_feedforward_layernorm.weight", (hidden,)
    if family.startswith(("qwen3", "gemma3")) and not is_linear:
        yield "self_attn.q_norm.weight", (head,)
        yield "self_attn.k_norm.weight", (head,)


def _shapes(config, fused):
    table = (config["vocab_size"], config["hidden_size"])
    yield "model.embed_tokens.weight", table
    for layer in range(config["num_hidden_layers"]):
        for name, shape in _layer_shapes(config, layer, fused):
            yield f"model.layers.{layer}.{name}", shape
    yield "model.norm.weight", table[1:]
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", table


def _weight(name, shape, seed, family):
    # NumPy promises that RandomState's numbers never change, which its newer generators do not.
    noise = np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(shape)
    if family == "gpt_oss" and (own := gpt_oss.own_weight(name, noise)) is not None:
        return own
    if family in gemma4.ARCHITECTURES and (own := gemma4.own_weight(name, noise)) is not None:
        return own
    if name.endswith("A_log"):
        return noise - 3  # so that a head remembers some tens of tokens
    if name.endswith("norm.weight") and family in hybrids.FAMILIES and "linear_attn" not in name:
        return 0.3 * noise
    if name.endswith("norm.weight") and family.startswith("gemma"):
        # Unless the layers outweigh its scaled, tied embeddings, it only repeats the last token.
        return 3 + noise if ".post_" in name else 0.3 * noise
    if name.endswith("norm.weight"):
        return 1 + 0.3 * noise
    if name.endswith("bias"):
        return 0.5 * noise
    gain = 1.2 if ".layers." in name else 2.5
    return gain / np.sqrt(shape[-1]) * noise


def make_tensors(config, seed=0, fused=False):
    return {
        name: _weight(name, shape, seed, config["model_type"]).astype(np.float32)
        for name, shape in _shapes(config, fused)
    }
