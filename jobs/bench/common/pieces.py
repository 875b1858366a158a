"""Divides a benchmark into pieces of under ten minutes, by a rough estimate for an H100.

vLLM's pieces are apart from those of the variants and the other peers, and llmbatch runs in both.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from common.checkpoint import checkpoint_bytes
from common.workloads import Setup, Workload

PIECE_SECONDS = 560
# Low enough for the slower side.
FLOPS, MEMORY_SPEED, DISK_SPEED, MOST_TOKENS_A_SECOND = 450e12, 2900e9, 1e9, 50_000
LEAST_CACHE_TOKENS = 30_000
JOB_START_SECONDS, VLLM_START_SECONDS = 8, 180
# With its set-up and warm-up, in units of llmbatch's time and in seconds on top.
PEER_COSTS = {"limit": (0, 25), "compiled": (1.5, 70), "transformers": (5, 30)}


class Piece(NamedTuple):
    workloads: list[str]
    repeats: range
    peers: list[str]
    variants: list[str]
    seconds: float


def work_seconds(workload: Workload) -> float:
    shape, answer = workload.shape, workload.mean_answer or workload.generated
    given = workload.prefix + (sum(workload.ragged) / 2 if workload.ragged else workload.given)
    attention = 2 * shape.layers * shape.heads * shape.head_size * given
    token_seconds = (2 * shape.weights(shape.active_experts) + attention) / FLOPS
    seconds = workload.rows * (given + answer) * max(token_seconds, 1 / MOST_TOKENS_A_SECOND)
    # Lengths that stop at random have twice the mean square, and a longest of ln(rows) means.
    cached = workload.rows * answer * (given + answer / (1 if workload.mean_answer else 2))
    token_bytes = shape.layers * shape.layer_cache_bytes
    steps = answer * (1 + math.log(workload.rows) * bool(workload.mean_answer))
    if workload.mean_answer:
        free_tokens = max((70e9 - checkpoint_bytes(shape)) / token_bytes, LEAST_CACHE_TOKENS)
        steps = max(steps, cached / (workload.cache_bytes / token_bytes or free_tokens))
    return seconds + (cached * token_bytes + steps * checkpoint_bytes(shape)) / MEMORY_SPEED


def divide(
    costs: dict[str, float], fixed: float, repeats: range
) -> Iterator[tuple[list[str], range, float]]:
    """Fills each piece with workloads, and then with as many of their repeats as fit."""
    names = list(costs)
    while names:
        count = 1
        while (
            names[count:]
            and fixed + sum(map(costs.__getitem__, names[: count + 1])) <= PIECE_SECONDS
        ):
            count += 1
        taken, names = names[:count], names[count:]
        once = sum(costs[name] for name in taken)
        most = max(int((PIECE_SECONDS - fixed) // once), 1)
        for first in range(0, len(repeats), most):
            some = repeats[first : first + most]
            yield taken, some, fixed + once * len(some)


def by_setup(workloads: dict[str, Workload]) -> dict[Setup, dict[str, Workload]]:
    groups: dict[Setup, dict[str, Workload]] = {}
    for name, workload in workloads.items():
        groups.setdefault(workload.setup, {})[name] = workload
    return groups


def vllm_seconds(workload: Workload) -> float:
    """Of both sides. Without stop tokens vLLM also runs to warm up and without logprobs, and its
    Python takes its time over each generated token."""
    seconds = work_seconds(workload)
    if workload.mean_answer:
        return JOB_START_SECONDS + 2 * seconds
    return (
        JOB_START_SECONDS
        + seconds
        + 3 * max(seconds, bool(workload.generated) * workload.tokens / 10_000)
    )


def pieces(
    workloads: dict[str, Workload], peers: list[str], variants: list[str], repeats: range
) -> Iterator[Piece]:
    beside_vllm = {n: w for n, w in workloads.items() if "vllm" in w.peers and "vllm" in peers}
    for setup, group in by_setup(beside_vllm).items():
        costs = {name: vllm_seconds(workload) for name, workload in group.items()}
        fixed = VLLM_START_SECONDS + checkpoint_bytes(setup.shape) / DISK_SPEED
        for names, some, seconds in divide(costs, fixed, repeats):
            yield Piece(names, some, ["vllm"], [], seconds)

    others, costs = [peer for peer in peers if peer != "vllm"], {}
    for name, workload in workloads.items():
        seconds = work_seconds(workload)
        jobs = 1 + len(set(workload.variants) & set(variants))
        own = [PEER_COSTS[peer] for peer in others if peer in workload.peers]
        if jobs > 1 or own or name not in beside_vllm:
            costs[name] = jobs * (JOB_START_SECONDS + seconds)
            costs[name] += sum(factor * seconds + more for factor, more in own)
    for names, some, seconds in divide(costs, 0, repeats):
        yield Piece(names, some, others, variants, seconds)
