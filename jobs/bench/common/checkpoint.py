"""Writes a checkpoint of random weights, for any engine to read, at the disk's speed."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.teachers import GptOss, Teacher
from common.workloads import Shape

# The weights are one run of random values over and over. Its length is a prime, so that each row of
# a matrix starts at another place in it.
RUN_VALUES = 4_194_301
WEIGHTS_FILE = "model.safetensors"
BFLOAT16_ONE = b"\x80\x3f"
MXFP4_BLOCK = 32
MXFP4_SCALE = bytes([127 - 7])  # which gives random four-bit values a deviation of 0.023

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


def tensors(shape: Shape) -> Tensors:
    yield "model.embed_tokens.weight", [shape.vocab, shape.hidden]
    if not shape.tied:
        yield "lm_head.weight", [shape.vocab, shape.hidden]
    yield "model.norm.weight", [shape.hidden]
    plain = ((f"{name}.weight", size) for name, size in layer_tensors(shape))
    own = list(gpt_oss_tensors(shape) if isinstance(shape, GptOss) else plain)
    for layer in range(shape.layers):
        yield from ((f"model.layers.{layer}.{name}", size) for name, size in own)


def can_be_written(shape: Shape) -> bool:
    """Qwen3.5's and Gemma 4's would take longer to write and to read than their work does."""
    return isinstance(shape, GptOss) or not isinstance(shape, Teacher)


def is_packed(name: str) -> bool:
    return name.endswith(("_blocks", "_scales"))


def tensor_bytes(name: str, size: list[int]) -> int:
    return math.prod(size) * (1 if is_packed(name) else 2)


def checkpoint_bytes(shape: Shape) -> int:
    return sum(tensor_bytes(*tensor) for tensor in tensors(shape))


def write_checkpoint(folder: Path, shape: Shape) -> None:
    """Norms are 1, and the rest has a deviation of 0.02. The file is named when it is whole."""
    header, end = {}, 0
    for name, size in tensors(shape):
        start, end = end, end + tensor_bytes(name, size)
        dtype = "U8" if is_packed(name) else "BF16"
        header[name] = {"dtype": dtype, "shape": size, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    floats = np.random.default_rng(0).normal(0, 0.02, RUN_VALUES).astype("<f4")
    halves, place = (floats.view("<u4") >> 16).astype("<u2"), 0
    nibbles = np.random.default_rng(1).integers(256, size=RUN_VALUES, dtype=np.uint8)
    draft = folder / "draft"
    with draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, size in tensors(shape):
            left = math.prod(size)
            if name.endswith(("norm.weight", "_scales")):
                file.write((MXFP4_SCALE if is_packed(name) else BFLOAT16_ONE) * left)
                continue
            run = nibbles if is_packed(name) else halves
            while left:
                piece = run[place : place + left]
                file.write(piece.data)
                left, place = left - len(piece), (place + len(piece)) % RUN_VALUES
    draft.rename(folder / WEIGHTS_FILE)
