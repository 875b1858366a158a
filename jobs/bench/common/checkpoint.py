"""Writes a checkpoint of random weights, for any engine to read, at the disk's speed."""

import json
import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.deepseek import DENSE_LAYERS, FP8_BLOCK, LATENT_SIZE, DeepSeek
from common.teachers import GptOss, Teacher
from common.workloads import Shape

# The weights are one run of random values over and over. Its length is a prime, so that each row of
# a matrix starts at another place in it.
RUN_VALUES = 4_194_301
WEIGHTS_FILE = "model.safetensors"
BFLOAT16_ONE = b"\x80\x3f"
MXFP4_BLOCK = 32
MXFP4_SCALE = bytes([127 - 7])  # which gives random four-bit values a deviation of 0.023
FP8_DEVIATION = 100  # before its scale
TYPE_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4}

Tensors = Iterator[tuple[str, list[int]]]


def mlp_tensors(shape: Shape) -> Tensors:
    module, names = "mlp", ["gate_proj", "up_proj", "down_proj"]
    if shape.family == "mixtral":
        module, names = "block_sparse_moe", ["w1", "w3", "w2"]
    sizes = [[shape.mlp, shape.hidden]] * 2 + [[shape.hidden, shape.mlp]]
    if shape.experts:
        yield f"{module}.gate", [shape.experts, shape.hidden]
    for mlp in [f"{module}.experts.{expert}" for expert in range(shape.experts)] or [module]:
        yield from ((f"{mlp}.{name}", size) for name, size in zip(names, sizes, strict=True))


def layer_tensors(shape: Shape) -> Tensors:
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    yield "input_layernorm", [shape.hidden]
    yield "post_attention_layernorm", [shape.hidden]
    yield "self_attn.q_proj", [queries, shape.hidden]
    yield "self_attn.k_proj", [keys, shape.hidden]
    yield "self_attn.v_proj", [keys, shape.hidden]
    yield "self_attn.o_proj", [shape.hidden, queries]
    if shape.family.startswith("qwen3"):
        yield "self_attn.q_norm", [shape.head_size]
        yield "self_attn.k_norm", [shape.head_size]
    yield from mlp_tensors(shape)


def gpt_oss_tensors(shape: Shape) -> Tensors:
    """A layer's, by their whole names."""
    for name, size in layer_tensors(replace(shape, experts=0)):
        if not name.startswith("mlp."):
            yield f"{name}.weight", size
        if name.startswith("self_attn."):
            yield f"{name}.bias", size[:1]
    yield "self_attn.sinks", [shape.heads]
    yield "mlp.router.weight", [shape.experts, shape.hidden]
    yield "mlp.router.bias", [shape.experts]
    for name, (rows, columns) in zip(["gate_up", "down"], shape.mlp_matrices(), strict=True):
        blocks = [shape.experts, rows, columns // MXFP4_BLOCK]
        yield f"mlp.experts.{name}_proj_blocks", [*blocks, MXFP4_BLOCK // 2]
        yield f"mlp.experts.{name}_proj_scales", blocks
        yield f"mlp.experts.{name}_proj_bias", [shape.experts, rows]


def deepseek_tensors(shape: DeepSeek, layer: int) -> Tensors:
    """A layer's, by their whole names."""
    modules = [(f"self_attn.{name}", list(size)) for name, size in shape.projections().items()]
    modules += [(f"{name}_layernorm", [shape.hidden]) for name in ("input", "post_attention")]
    modules.append(("self_attn.q_a_layernorm", [shape.query_rank]))
    modules.append(("self_attn.kv_a_layernorm", [LATENT_SIZE]))
    modules += mlp_tensors(shape.dense() if layer < DENSE_LAYERS else shape)
    if layer >= DENSE_LAYERS:
        shared = mlp_tensors(replace(shape, experts=0))
        modules += [(name.replace("mlp.", "mlp.shared_experts."), size) for name, size in shared]
        yield "mlp.gate.e_score_correction_bias", [shape.experts]
    for name, size in modules:
        yield f"{name}.weight", size
        if "_proj" in name:
            yield f"{name}.weight_scale_inv", [math.ceil(side / FP8_BLOCK) for side in size]


def tensors(shape: Shape) -> Tensors:
    yield "model.embed_tokens.weight", [shape.vocab, shape.hidden]
    if not shape.tied:
        yield "lm_head.weight", [shape.vocab, shape.hidden]
    yield "model.norm.weight", [shape.hidden]
    plain = ((f"{name}.weight", size) for name, size in layer_tensors(shape))
    own = list(gpt_oss_tensors(shape) if isinstance(shape, GptOss) else plain)
    for layer in range(shape.layers):
        if isinstance(shape, DeepSeek):
            own = list(deepseek_tensors(shape, layer))
        yield from ((f"model.layers.{layer}.{name}", size) for name, size in own)


def can_be_written(shape: Shape) -> bool:
    """Qwen3.5's and Gemma 4's would take longer to write and to read than their work does."""
    return isinstance(shape, (GptOss, DeepSeek)) or not isinstance(shape, Teacher)


def tensor_type(shape: Shape, name: str) -> str:
    if name.endswith(("_blocks", "_scales")):
        return "U8"
    if name.endswith(("_scale_inv", "_correction_bias")):
        return "F32"
    return "F8_E4M3" if isinstance(shape, DeepSeek) and "_proj" in name else "BF16"


def tensor_bytes(shape: Shape, name: str, size: list[int]) -> int:
    return math.prod(size) * TYPE_BYTES[tensor_type(shape, name)]


def checkpoint_bytes(shape: Shape) -> int:
    return sum(tensor_bytes(shape, *tensor) for tensor in tensors(shape))


def constant_of(name: str) -> bytes | None:
    """The value of a tensor that is not random."""
    constants = {
        "norm.weight": BFLOAT16_ONE,
        "_scales": MXFP4_SCALE,
        "_scale_inv": struct.pack("<f", 0.02 / FP8_DEVIATION),
        "_correction_bias": struct.pack("<f", 0),
    }
    return next((value for end, value in constants.items() if name.endswith(end)), None)


def random_runs() -> dict[str, np.ndarray]:
    """By type. E4M3 is float32's sign, low exponent bits and high mantissa bits, once scaled."""
    floats = np.random.default_rng(0).normal(0, 0.02, RUN_VALUES).astype("<f4")
    wide = (floats * FP8_DEVIATION / 0.02).clip(-448, 448).astype("<f4")
    bits = (wide * np.float32(2.0**-120)).view("<u4")
    return {
        "BF16": (floats.view("<u4") >> 16).astype("<u2"),
        "U8": np.random.default_rng(1).integers(256, size=RUN_VALUES, dtype=np.uint8),
        "F8_E4M3": (bits >> 24 & 0x80 | bits >> 20 & 0x7F).astype(np.uint8),
    }


def write_checkpoint(folder: Path, shape: Shape) -> None:
    """Norms are 1, and the rest has a deviation of 0.02. The file is named when it is whole."""
    header, end = {}, 0
    for name, size in tensors(shape):
        start, end = end, end + tensor_bytes(shape, name, size)
        dtype = tensor_type(shape, name)
        header[name] = {"dtype": dtype, "shape": size, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    runs, place = random_runs(), 0
    draft = folder / "draft"
    with draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, size in tensors(shape):
            left = math.prod(size)
            if constant := constant_of(name):
                file.write(constant * left)
                continue
            run = runs[tensor_type(shape, name)]
            while left:
                piece = run[place : place + left]
                file.write(piece.data)
                left, place = left - len(piece), (place + len(piece)) % RUN_VALUES
    draft.rename(folder / WEIGHTS_FILE)
