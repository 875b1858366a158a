"""What the limit and the peers share. They run on the first visible GPU, or else on the CPU."""

import time
from collections.abc import Callable

import torch


def on_gpu() -> bool:
    return torch.cuda.is_available()


def device() -> torch.device:
    return torch.device("cuda" if on_gpu() else "cpu")


def random_tensor(*size: int, deviation: float = 0.02) -> torch.Tensor:
    return torch.empty(size, dtype=torch.bfloat16, device=device()).normal_(std=deviation)


def seconds_once(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if on_gpu() else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def seconds_sustained(work: Callable[[], object], duration: float = 4.0) -> float:
    """The mean of calls after the first, made for long enough that a GPU's power limit tells."""
    work()
    times = [seconds_once(work)]
    while on_gpu() and sum(times) < duration:
        times.append(seconds_once(work))
    return sum(times) / len(times)
