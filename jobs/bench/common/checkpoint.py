"""Writes a checkpoint of random bfloat16 weights, for any engine to read, at the disk's speed."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from common.workloads import Shape

# The weights are one run of random values over and over. Its length is a prime, so that each row of
# a matrix starts at another place in it.
RUN_VALUES = 4_194_301
WEIGHTS_FILE = "model.safetensors"
BFLOAT16_ONE = b"\x80\x3f"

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


def tensors(shape: Shape) -> Tensors:
    yield "model.embed_tokens.weight", [shape.vocab, shape.hidden]
    if not shape.tied:
        yield "lm_head.weight", [shape.vocab, shape.hidden]
    yield "model.norm.weight", [shape.hidden]
    for layer in range(shape.layers):
        for name, size in layer_tensors(shape):
            yield f"model.layers.{layer}.{name}.weight", size


def checkpoint_bytes(shape: Shape) -> int:
    return sum(2 * math.prod(size) for _, size in tensors(shape))


def write_checkpoint(folder: Path, shape: Shape) -> None:
    """Matrices have a deviation of 0.02, and norms are 1. The file is named when it is whole."""
    header, end = {}, 0
    for name, size in tensors(shape):
        start, end = end, end + 2 * math.prod(size)
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    floats = np.random.default_rng(0).normal(0, 0.02, RUN_VALUES).astype("<f4")
    run, place = (floats.view("<u4") >> 16).astype("<u2"), 0
    draft = folder / "draft"
    with draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, size in tensors(shape):
            if len(size) == 1:
                file.write(BFLOAT16_ONE * size[0])
                continue
            left = math.prod(size)
            while left:
                piece = run[place : place + left]
                file.write(piece.data)
                left, place = left - len(piece), (place + len(piece)) % RUN_VALUES
    draft.rename(folder / WEIGHTS_FILE)
