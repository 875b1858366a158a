"""A reference, which `--peers` and the results call `limit`: the rate at which PyTorch does a
workload's GEMMs and nothing else, except that generating also reads the cache and any recurrent
state once a token, at the speed of a plain copy. It is no bound: a tuned GEMM can beat PyTorch's,
and a read a copy.

A mixture of experts is held to the rate of a large dense model's GEMMs on its active FLOPs,
however small its own are and however long its weights take to read."""

from functools import cache

import torch

from common.workloads import LLAMA_3_8B, PASS_TOKENS, TINY, Shape, Workload
from peers.timing import on_gpu, random_tensor, seconds_sustained


def product_seconds(tokens: int, matrices: list[torch.Tensor]) -> float:
    widths = {matrix.shape[1] for matrix in matrices}
    inputs = {width: random_tensor(tokens, width, deviation=1) for width in widths}

    def multiply() -> None:
        for matrix in matrices:
            torch.nn.functional.linear(inputs[matrix.shape[1]], matrix)

    return seconds_sustained(multiply)


def dense_matrices(shape: Shape) -> list[torch.Tensor]:
    """The output head comes last."""
    sizes = [size for layer in shape.all_layers() for size in layer.matrices]
    return [random_tensor(*size) for size in [*sizes, (shape.vocab, shape.hidden)]]


@cache
def dense_flops_a_second() -> float:
    matrices = dense_matrices(LLAMA_3_8B if on_gpu() else TINY)
    flops = 2 * PASS_TOKENS * sum(matrix.numel() for matrix in matrices)
    return flops / product_seconds(PASS_TOKENS, matrices)


def cache_read_seconds(workload: Workload) -> float:
    source = random_tensor(2**30 if on_gpu() else 2**10)
    bytes_a_second = 2 * source.nbytes / seconds_sustained(source.clone, 0.5)
    shape, mean_length = workload.shape, workload.given + workload.generated / 2
    row_bytes = sum(layer.row_bytes(mean_length) for layer in shape.all_layers())
    return workload.rows * (workload.generated - 1) * row_bytes / bytes_a_second


def dense_seconds(workload: Workload) -> float:
    whole = dense_matrices(workload.shape)
    passes = workload.rows * workload.given / PASS_TOKENS
    if not workload.generated:
        return passes * product_seconds(PASS_TOKENS, whole)
    # The prompt's own pass gives the first token, and lacks only the head.
    prefill = passes * product_seconds(PASS_TOKENS, whole[:-1])
    first = product_seconds(workload.rows, whole[-1:])
    return prefill + first + (workload.generated - 1) * product_seconds(workload.rows, whole)


def mixture_seconds(workload: Workload) -> float:
    shape, fed = workload.shape, workload.rows * (workload.given + max(workload.generated - 1, 0))
    body, head = shape.body_weights(shape.active_experts), shape.vocab * shape.hidden
    return 2 * (fed * body + workload.tokens * head) / dense_flops_a_second()


def measure(workload: Workload) -> dict[str, float]:
    seconds = mixture_seconds(workload) if workload.shape.experts else dense_seconds(workload)
    if workload.generated:
        seconds += cache_read_seconds(workload)
    figures = {"rate": workload.tokens / seconds}
    if workload.shape.experts:
        figures["dense_tflops"] = dense_flops_a_second() / 1e12
    return figures
