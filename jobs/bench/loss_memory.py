"""Prints the peak memory and the time of kd_linear_loss beside those of the head and kd_loss.

    python jobs/bench/loss_memory.py --tokens 512 2048

Each takes one row, forward and backward, in a process of its own on the CPU. Memory is the rise of
the resident set over the inputs, so it includes the gradients. The values are random.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import llmbatch

ENTRIES = 64


def random_batch(tokens: int, vocab_size: int) -> dict[str, torch.Tensor]:
    random, targets = np.random.default_rng(0), tokens - 1
    logprobs = np.log(random.dirichlet(np.ones(ENTRIES + 1), targets)).astype(np.float32)
    ids = [random.choice(vocab_size, ENTRIES, replace=False) for _ in range(targets)]
    row = {
        "input_ids": random.integers(vocab_size, size=tokens),
        "position": np.arange(1, tokens),
        "top_ids": np.array(ids),
        "top_logprobs": logprobs[:, :-1],
        "tail_logprob": logprobs[:, -1],
    }
    return llmbatch.collate([row])


def peak_gibibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(name: str, tokens: int, vocab_size: int, width: int) -> str:
    torch.manual_seed(0)
    batch = random_batch(tokens, vocab_size)
    hidden = torch.randn(1, tokens, width, requires_grad=True)
    weight = torch.empty(vocab_size, width).normal_(std=width**-0.5).requires_grad_()
    memory, start = peak_gibibytes(), time.process_time()
    if name == "kd_loss":
        loss = llmbatch.kd_loss(hidden @ weight.T, batch)
    else:
        loss = llmbatch.kd_linear_loss(hidden, weight, batch)
    loss.backward()
    return (
        f"{tokens:>6} tokens  {name:<14}  {peak_gibibytes() - memory:5.2f} GiB  "
        f"{time.process_time() - start:6.1f} s of CPU  loss {loss.item():.5f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--vocab-size", type=int, default=152_000)
    parser.add_argument("--width", type=int, default=256, help="of the hidden states")
    arguments = parser.parse_args()
    for tokens in arguments.tokens:
        for name in "kd_loss", "kd_linear_loss":
            # A process's peak never falls, so each needs a new one.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                task = pool.submit(measure, name, tokens, arguments.vocab_size, arguments.width)
                print(task.result(), flush=True)


if __name__ == "__main__":
    main()
