"""The strongest peer in PyTorch: a bare Llama under torch.compile, with merged weights, cuDNN's
attention for scoring and a static cache for generating. It pads nothing and writes no file."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from common.workloads import TOP_COUNT, Workload
from peers.timing import device, on_gpu, random_tensor, seconds_once, seconds_sustained


class Layer(NamedTuple):
    qkv: Tensor
    output: Tensor
    gate_up: Tensor
    down: Tensor
    attention_norm: Tensor
    mlp_norm: Tensor


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, backend="inductor" if on_gpu() else "eager")


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).bfloat16()


def project(
    stream: Tensor, layer: Layer, head_counts: list[int], cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [rows, heads, tokens, head size]."""
    merged = linear(rms_norm(stream, stream.shape[-1:], layer.attention_norm), layer.qkv)
    queries, keys, values = merged.unflatten(-1, (sum(head_counts), -1)).split(head_counts, 2)
    queries, keys = rotate(queries, cos, sin), rotate(keys, cos, sin)
    return queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    rows, _, tokens, head_size = queries.shape
    if tokens == 1:
        # The queries that share a KV head pose as its tokens, so that its cache is read once.
        grouped = queries.reshape(rows, keys.shape[1], -1, head_size)
        return scaled_dot_product_attention(grouped, keys, values).reshape(rows, 1, -1)
    mixed = scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


def finish_layer(stream: Tensor, layer: Layer, attended: Tensor) -> Tensor:
    stream = stream + linear(attended, layer.output)
    normed = rms_norm(stream, stream.shape[-1:], layer.mlp_norm)
    gate, up = linear(normed, layer.gate_up).chunk(2, -1)
    return stream + linear(silu(gate) * up, layer.down)


def whole_layer(
    stream: Tensor, layer: Layer, head_counts: list[int], cos: Tensor, sin: Tensor
) -> Tensor:
    return finish_layer(stream, layer, attend(*project(stream, layer, head_counts, cos, sin)))


def select(stream: Tensor, head: Tensor, draw: bool) -> list[Tensor]:
    """The best logprobs, their ids, and a drawn token if asked for."""
    logits = linear(rms_norm(stream, stream.shape[-1:]), head)
    best, ids = logits.topk(TOP_COUNT)
    results = [(best - logits.float().logsumexp(-1, keepdim=True)).half(), ids.int()]
    if draw:
        noise = -(-torch.rand_like(logits, dtype=torch.float32).log()).log()
        results.append((logits.float() + noise).argmax(-1, keepdim=True))
    return results


class Model:
    def __init__(self, workload: Workload) -> None:
        shape = workload.shape
        self.layers = [
            Layer(
                *(random_tensor(*size) for size in shape.layer_matrices()),
                *(1 + random_tensor(shape.hidden) for _ in range(2)),
            )
            for _ in range(shape.layers)
        ]
        self.embedding, self.head = (random_tensor(shape.vocab, shape.hidden) for _ in range(2))
        self.head_counts = [shape.heads, shape.kv_heads, shape.kv_heads]
        frequencies = shape.rope_theta ** -(torch.arange(0, shape.head_size, 2) / shape.head_size)
        angles = torch.arange(workload.given + workload.generated)[:, None, None] * frequencies
        self.cos, self.sin = angles.cos().to(device()), angles.sin().to(device())
        self.project, self.finish_layer = compiled(project), compiled(finish_layer)
        self.whole_layer, self.select = compiled(whole_layer), compiled(select)

    def score(self, tokens: Tensor) -> list[Tensor]:
        stream = self.embedding[tokens]
        for layer in self.layers:
            stream = self.whole_layer(stream, layer, self.head_counts, self.cos, self.sin)
        return [result.cpu() for result in self.select(stream, self.head, draw=False)]

    def extend(self, tokens: Tensor, start: int, cache: Tensor) -> Tensor:
        """Adds tokens to the cache at `start`, and returns the stream at each row's last."""
        stream, end = self.embedding[tokens], start + tokens.shape[1]
        cos, sin = self.cos[start:end], self.sin[start:end]
        for layer, (keys, values) in zip(self.layers, cache[..., :end, :], strict=True):
            queries, *fresh = self.project(stream, layer, self.head_counts, cos, sin)
            keys[:, :, start:], values[:, :, start:] = fresh
            stream = self.finish_layer(stream, layer, attend(queries, keys, values))
        return stream[:, -1].contiguous()

    def generate(self, prompts: Tensor, count: int, cache: Tensor, rows_a_pass: int) -> object:
        passes = zip(prompts.split(rows_a_pass), cache.split(rows_a_pass, 2), strict=True)
        stream = torch.cat([self.extend(tokens, 0, own_cache) for tokens, own_cache in passes])
        kept = []
        for step in range(count):
            *top, drawn = self.select(stream, self.head, draw=True)
            kept += [result.to("cpu", non_blocking=True) for result in top]
            if step < count - 1:
                stream = self.extend(drawn, prompts.shape[1] + step, cache)
        return kept


def measure(workload: Workload) -> dict[str, float]:
    torch.compiler.reset()
    model, shape = Model(workload), workload.shape
    tokens = torch.randint(shape.vocab, (workload.rows, workload.given), device=device())
    if not workload.generated:
        batch = tokens[: workload.rows_a_pass]
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if on_gpu() else SDPBackend.MATH):
            return {"rate": batch.numel() / seconds_sustained(lambda: model.score(batch))}

    # cuDNN's attention would make a new plan for each length of the cache.
    torch.backends.cuda.enable_cudnn_sdp(False)
    length = workload.given + workload.generated
    size = (shape.layers, 2, workload.rows, shape.kv_heads, length, shape.head_size)
    cache = torch.empty(size, dtype=torch.bfloat16, device=device())
    model.generate(tokens, 3, cache, workload.rows_a_pass)
    seconds = seconds_once(
        lambda: model.generate(tokens, workload.generated, cache, workload.rows_a_pass)
    )
    return {"rate": workload.tokens / seconds}
