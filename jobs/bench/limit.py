"""The limit: the rate at which a device does a workload's matrix products and nothing else, except
that generating must also read the cache once a token, at the speed of a plain copy."""

import torch

from timing import on_gpu, random_tensor, seconds_sustained
from workloads import Workload


def product_seconds(tokens: int, matrices: list[torch.Tensor]) -> float:
    widths = {matrix.shape[1] for matrix in matrices}
    inputs = {width: random_tensor(tokens, width, deviation=1) for width in widths}

    def multiply() -> None:
        for matrix in matrices:
            torch.nn.functional.linear(inputs[matrix.shape[1]], matrix)

    return seconds_sustained(multiply)


def cache_read_seconds(workload: Workload) -> float:
    source = random_tensor(2**30 if on_gpu() else 2**10)
    bytes_a_second = 2 * source.nbytes / seconds_sustained(source.clone, 0.5)
    shape, mean_length = workload.shape, workload.given + workload.generated / 2
    bytes_a_token = shape.layers * 2 * shape.kv_heads * shape.head_size * source.itemsize
    return workload.tokens * mean_length * bytes_a_token / bytes_a_second


def measure(workload: Workload) -> dict[str, float]:
    shape = workload.shape
    body = [random_tensor(*size) for size in shape.layer_matrices() * shape.layers]
    whole = [*body, random_tensor(shape.vocab, shape.hidden)]
    pass_tokens = workload.rows_a_pass * workload.given
    passes = workload.rows / workload.rows_a_pass
    if workload.generated:
        seconds = passes * product_seconds(pass_tokens, body)
        seconds += workload.generated * product_seconds(workload.rows, whole)
        seconds += cache_read_seconds(workload)
    else:
        seconds = passes * product_seconds(pass_tokens, whole)
    return {"rate": workload.tokens / seconds}
