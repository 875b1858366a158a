"""What the tiny checkpoints need for gpt-oss."""

import numpy as np

from support.fp8 import Stored

# Five blocks of 32 divide evenly among no number of shards that the tests use.
SETTINGS = {
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "attention_bias": True,
    "sliding_window": 37,
    "swiglu_limit": 7.0,
    "rope_theta": 1.5e3,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "truncate": False,
    },
}
PACKED = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def own_shapes(config):
    """Of a layer's sinks, router and experts, as a 16-bit copy has them."""
    count, hidden = config["num_local_experts"], config["hidden_size"]
    size = config["intermediate_size"]
    yield "self_attn.sinks", (config["num_attention_heads"],)
    yield "mlp.router.weight", (count, hidden)
    yield "mlp.router.bias", (count,)
    yield "mlp.experts.gate_up_proj", (count, hidden, 2 * size)
    yield "mlp.experts.gate_up_proj_bias", (count, 2 * size)
    yield "mlp.experts.down_proj", (count, size, hidden)
    yield "mlp.experts.down_proj_bias", (count, hidden)


def own_weight(name, noise):
    """Sinks that rival the best keys, and gates that the limit often cuts; None for the rest."""
    if name.endswith("sinks"):
        return 3 + 2 * noise
    gains = {"gate_up_proj": 4, "down_proj": 0.1}
    gain = gains.get(name.rpartition(".")[2])
    return gain and gain / np.sqrt(noise.shape[1]) * noise


def pack(tensors):
    """Replaces the experts' matrices with MXFP4 blocks and scales."""
    for name in [name for name in tensors if name.endswith("_proj")]:
        rows = tensors.pop(name).transpose(0, 2, 1)
        blocks = rows.reshape(*rows.shape[:2], -1, 32)
        powers = np.round(np.log2(np.abs(blocks).max(-1) / MAGNITUDES[-1]))
        scaled = np.abs(blocks) / 2 ** powers[..., None]
        codes = np.digitize(scaled, (MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2) + 8 * (blocks < 0)
        tensors[f"{name}_blocks"] = Stored("uint8", codes[..., ::2] + 16 * codes[..., 1::2])
        tensors[f"{name}_scales"] = Stored("uint8", powers + 127)
